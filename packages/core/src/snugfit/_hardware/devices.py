"""The one interface to what differs between kinds of device. Planners and runtimes ask it, not the type."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

import torch

from snugfit._errors import SnugfitError
from snugfit._hardware import cuda_allocator
from snugfit._hardware.calibration import rates_of
from snugfit._hardware.cards import is_real
from snugfit._hardware.host_buffers import measured_link
from snugfit._hardware.host_memory import free_host_bytes
from snugfit._hardware.rates import LINKS, Rates, cpu_rates

META, CPU = torch.device("meta"), torch.device("cpu")


class Hardware:
    """A device that snugfit knows nothing special about. It need not be present."""

    caches_segments = False
    """Its allocator keeps freed segments, and so can reserve much more than is alive."""
    context_bytes = 0
    """What a process takes of the device before its first tensor."""
    has_own_memory = False
    """So a tensor that waits on the host really leaves it more."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def rates(self) -> Rates:
        return cpu_rates(torch.get_num_threads())

    @property
    def link_bytes_per_second(self) -> float:
        """Of a copy to the host, or from there."""
        return self.rates.bytes_per_second / 2

    def in_blocks(self, size: int) -> int:
        """The least that the allocator counts for a request."""
        return size

    def rounded(self, size: int) -> int:
        """The most that it counts, whatever it has cached."""
        return size

    def without_remainder(self, size: int) -> int:
        """The least that it counts, for a size that `rounded` gave."""
        return size

    def free_bytes(self) -> int:
        raise SnugfitError(
            f"budget='auto' cannot tell how much memory is free on {self.device}. Give a size."
        )

    def fragments(self) -> bool:
        """Whether a call must make do with segments of fixed sizes."""
        return False

    def is_short_of(self, reserve_bytes: int) -> bool:
        """Whether segments of fixed sizes, so many bytes in all, would not fit now."""
        return False

    def update_bytes(self, sizes: Sequence[int]) -> int:
        """Adam's temporaries, for weights of these sizes in the optimizer's order.

        It makes one weight's denominator at a time, in two steps, while the previous one's is still alive.
        """
        return max((before + 2 * size for before, size in pairwise([0, *sizes])), default=0)


class _Cpu(Hardware):
    def free_bytes(self) -> int:
        return super().free_bytes() if (free := free_host_bytes()) is None else free


class _Cuda(Hardware):
    caches_segments = has_own_memory = True
    # The context, and the kernels and workspaces of cuBLAS and cuDNN. It varies by card, so it is set high.
    context_bytes = 768 << 20
    # Libraries go on loading kernels and taking workspaces.
    _RESERVE_BYTES = 256 << 20
    # A larger request gets a whole cached block, rather than one with so small a remainder split off.
    _LARGE = 1 << 20

    @property
    def rates(self) -> Rates:
        return rates_of(self.device)

    @property
    def link_bytes_per_second(self) -> float:
        """A plan that is chosen by the clock may round differently in the next process."""
        is_measured = is_real(self.device) and not torch.are_deterministic_algorithms_enabled()
        return (measured_link(self.device) if is_measured else None) or LINKS["pcie"][1]

    def in_blocks(self, size: int) -> int:
        return -(-size // 512) * 512

    def rounded(self, size: int) -> int:
        size = self.in_blocks(size)
        return size + self._LARGE if size > self._LARGE else size

    def without_remainder(self, size: int) -> int:
        return size - self._LARGE if size > 2 * self._LARGE else size

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        counters = torch.cuda.memory_stats_as_nested_dict(self.device)
        reserved, live = (counters[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "allocated"))
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        return int(min(free + reserved - self._RESERVE_BYTES, allowed) - live)

    def fragments(self) -> bool:
        return cuda_allocator.fragments()

    def is_short_of(self, reserve_bytes: int) -> bool:
        if torch.cuda.is_current_stream_capturing():
            return False
        return self.free_bytes() < reserve_bytes and not cuda_allocator.expands_now()

    def update_bytes(self, sizes: Sequence[int]) -> int:
        """Here it makes all the denominators at once."""
        return sum(sizes)


@cache
def hardware(device: torch.device) -> Hardware:
    return {"cpu": _Cpu, "cuda": _Cuda}.get(device.type, Hardware)(device)


def concrete_device(device: torch.device) -> torch.device:
    """`device` as a tensor would report it: "cuda" gains its index, and "cpu:0" loses it."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
    return CPU if device.type == "cpu" else device


def rng_states(devices: Iterable[torch.device]) -> dict[torch.device, torch.Tensor]:
    return {
        each: torch.get_rng_state() if each == CPU else torch.get_device_module(each).get_rng_state(each)
        for each in devices
    }


def set_rng_states(states: Mapping[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device == CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
