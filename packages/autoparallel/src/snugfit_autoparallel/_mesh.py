"""A grid of devices, and how long a collective takes along each of its axes."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from snugfit.internal.devices import LINKS

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_DEVICES_A_HOST = 8

# On n devices a collective takes `passes * (n - 1)` hops, each carrying `1 / n**power` of the whole tensor.
_PASSES_AND_POWER = {
    "all_gather": (1, 1),
    "reduce_scatter": (1, 1),
    "all_reduce": (2, 1),
    "all_to_all": (1, 2),
    "rotate": (1, 1),
    "broadcast": (1, 1),
}

_SMALL_PROBE_BYTES = 1 << 10
_LARGE_PROBE_BYTES = {"cpu": 4 << 20, "accelerator": 64 << 20}
_PROBE_REPEATS = 5
# What a collective took under a fake process group, where nothing travels. It keeps small weights whole.
_START_SECONDS = 40e-6
# Links that are said to be faster than any real ones, in order to force a split, are taken at their word.
_MOST_START_HOPS = 16


@dataclass(frozen=True, init=False)
class Mesh:
    """A grid of devices, with the latency and the bandwidth of the links along each axis.

    Each rate is one number, or one for each axis. A rate left out is that of a modelled cluster: the
    trailing axes that together hold at most 8 devices are NVLink, the others InfiniBand. A mesh only
    describes devices, so planning with it needs no process group.

    >>> Mesh((2, 4)).size
    8
    >>> Mesh((4, 8)) == Mesh.preset((4, 8), ("infiniband", "nvlink"))
    True
    """

    shape: tuple[int, ...]
    latency_seconds: tuple[float, ...]
    bytes_per_second: tuple[float, ...]

    def __init__(
        self,
        shape: Sequence[int],
        latency_seconds: float | Sequence[float] | None = None,
        bytes_per_second: float | Sequence[float] | None = None,
    ) -> None:
        shape = _checked_shape(shape)
        links = [
            LINKS["nvlink" if math.prod(shape[axis:]) <= _DEVICES_A_HOST else "infiniband"]
            for axis in range(len(shape))
        ]
        if latency_seconds is None:
            latency_seconds = [latency for latency, _ in links]
        if bytes_per_second is None:
            bytes_per_second = [bandwidth for _, bandwidth in links]
        latencies = _checked_rates("latency_seconds", latency_seconds, shape, zero_allowed=True)
        bandwidths = _checked_rates("bytes_per_second", bytes_per_second, shape, zero_allowed=False)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "latency_seconds", latencies)
        object.__setattr__(self, "bytes_per_second", bandwidths)

    @classmethod
    def preset(cls, shape: Sequence[int], links: str | Sequence[str]) -> Mesh:
        """A mesh with nominal rates. A link is "nvlink", "pcie", "infiniband" or "ethernet"."""
        shape = _checked_shape(shape)
        names = _for_each_axis("links", links, shape)
        for name in names:
            if not isinstance(name, str) or name not in LINKS:
                raise ValueError(f"There is no link called {name!r}. Choose from {', '.join(LINKS)}.")
        return cls(shape, [LINKS[name][0] for name in names], [LINKS[name][1] for name in names])

    @classmethod
    def measure(cls, device_mesh: DeviceMesh) -> Mesh:
        """Times the links of a `DeviceMesh`. Every rank must call it, and all get the same figures."""
        check_device_mesh(device_mesh)
        modelled = cls(tuple(device_mesh.shape))
        device = torch.device(device_mesh.device_type)
        groups = {axis: device_mesh.get_group(axis) for axis, n in enumerate(modelled.shape) if n > 1}
        large_bytes = _LARGE_PROBE_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        timings = [
            [_time_all_reduce(nbytes, group, device) for nbytes in (_SMALL_PROBE_BYTES, large_bytes)]
            for group in groups.values()
        ]
        slowest = torch.tensor(timings, device=device, dtype=torch.float32)
        for group in groups.values():
            dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        latencies, bandwidths = list(modelled.latency_seconds), list(modelled.bytes_per_second)
        for axis, (small, large) in zip(groups, slowest.tolist(), strict=True):
            n = modelled.shape[axis]
            hops = 2 * (n - 1)
            latencies[axis] = small / hops
            # Noise can make the small probe the slower one.
            bandwidths[axis] = hops * large_bytes / n / max(large - small, large / 2)
        return cls(modelled.shape, latencies, bandwidths)

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.shape)

    def seconds(self, kind: str, axis: int, nbytes: float) -> float:
        """The time of a ring collective. `nbytes` is the whole tensor on that axis, gathered or unreduced."""
        if kind not in _PASSES_AND_POWER:
            raise ValueError(f"There is no collective {kind!r}. Choose from {', '.join(_PASSES_AND_POWER)}.")
        if not 0 <= axis < len(self.shape):
            raise ValueError(f"A mesh of shape {self.shape} has no axis {axis}.")
        if nbytes < 0:
            raise ValueError(f"nbytes must not be negative, but is {nbytes}.")
        passes, power = _PASSES_AND_POWER[kind]
        n = self.shape[axis]
        hop_seconds: float = self.latency_seconds[axis] + nbytes / n**power / self.bytes_per_second[axis]
        return passes * (min(n - 1, 1) if kind == "rotate" else n - 1) * hop_seconds


def collective_seconds(mesh: Mesh, kind: str, axis: int, nbytes: float) -> float:
    """`Mesh.seconds`, and the time that a rank takes to start it."""
    start = min(_START_SECONDS, _MOST_START_HOPS * mesh.latency_seconds[axis])
    return mesh.seconds(kind, axis, nbytes) + start * (mesh.shape[axis] > 1)


def check_device_mesh(device_mesh: object) -> None:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(
            f"Expected a torch DeviceMesh, but got {type(device_mesh).__name__}. "
            "Make one with torch.distributed.device_mesh.init_device_mesh."
        )
    if device_mesh.get_coordinate() is None:
        raise ValueError(f"Rank {dist.get_rank()} is not in {device_mesh}. Call this only on its ranks.")


def _checked_shape(shape: Sequence[Any]) -> tuple[int, ...]:
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise TypeError(f"A mesh's shape is a tuple such as (8,) or (2, 4), but got {shape!r}.")
    if not shape or any(isinstance(n, bool) or not isinstance(n, Integral) or int(n) < 1 for n in shape):
        raise ValueError(f"A mesh's shape is one or more positive integers, but got {shape!r}.")
    return tuple(int(n) for n in shape)


def _for_each_axis(name: str, given: object, shape: tuple[int, ...]) -> tuple[Any, ...]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return (given,) * len(shape)
    if len(given) != len(shape):
        raise ValueError(
            f"{name} has {len(given)} values, but the mesh {shape} has {len(shape)} axes. "
            "Give one value, or one for each axis."
        )
    return tuple(given)


def _checked_rates(
    name: str, given: object, shape: tuple[int, ...], *, zero_allowed: bool
) -> tuple[float, ...]:
    rates = _for_each_axis(name, given, shape)
    for rate in rates:
        if isinstance(rate, bool) or not isinstance(rate, Real):
            raise TypeError(f"{name} is a number, or one for each axis, but got {given!r}.")
        if not math.isfinite(rate) or rate < 0 or (rate == 0 and not zero_allowed):
            bound = "not negative" if zero_allowed else "positive"
            raise ValueError(f"{name} must be finite and {bound}, but got {given!r}.")
    return tuple(float(rate) for rate in rates)


def _time_all_reduce(nbytes: int, group: dist.ProcessGroup, device: torch.device) -> float:
    probe = torch.zeros(nbytes // 4, dtype=torch.float32, device=device)
    finished = []
    # The first call, which sets up the connections and lines up the ranks, only starts the clock.
    for _ in range(1 + _PROBE_REPEATS):
        dist.all_reduce(probe, group=group)
        if device.type != "cpu":
            torch.accelerator.synchronize()
        finished.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(finished))
