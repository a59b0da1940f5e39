"""Reads the `mesh` and `data_parallel` that `snugfit.fit` is given."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from snugfit import SnugfitError
from snugfit.internal.devices import concrete_device
from snugfit.internal.ranks import join_launched_job
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._strategies.given import mesh_from


@dataclass(frozen=True)
class MeshLayout:
    """The axes along which one batch is split come first. A weight's rows are cut along them first, so
    gathering along the others gives the piece that the split calls read."""

    device_mesh: DeviceMesh
    links: Mesh
    device: torch.device
    split_axes: int
    """How many there are."""

    @classmethod
    def of(cls, mesh: Any, data_parallel: Any, device: torch.device | None) -> "MeshLayout":
        given = mesh if isinstance(mesh, DeviceMesh) else None
        links = mesh_from(mesh if given is None else tuple(given.shape))
        batched = _batched_axes(data_parallel, len(links.shape), given.mesh_dim_names if given else None)
        device = _device_for(given, device)
        join_launched_job(device)
        if not dist.is_initialized():
            raise SnugfitError("A mesh needs several ranks. Start the script with torchrun.")
        check_spans_the_world(links.size)
        given = given or init_device_mesh(device.type, links.shape)
        order = [*(axis for axis in range(given.ndim) if axis not in batched), *batched]
        if 0 < len(batched) < given.ndim:
            names = tuple(
                (given.mesh_dim_names or [f"axis {x}" for x in range(given.ndim)])[x] for x in order
            )
            given = DeviceMesh(device.type, given.mesh.permute(order), mesh_dim_names=names)
        return cls(given, _along(links, order), device, given.ndim - len(batched))

    def split(self) -> tuple[DeviceMesh, Mesh]:
        """Of the ranks that share this one's batch."""
        mesh, links = self.device_mesh, _along(self.links, list(range(self.split_axes)))
        return mesh if self.split_axes == mesh.ndim else mesh[mesh.mesh_dim_names[: self.split_axes]], links  # type: ignore[index]


def check_spans_the_world(size: int) -> None:
    if size != dist.get_world_size():
        raise SnugfitError(f"The mesh has {size} devices, but the world {dist.get_world_size()} ranks.")


def _along(links: Mesh, axes: list[int]) -> Mesh:
    fields: Any = links.shape, links.latency_seconds, links.bytes_per_second
    return Mesh(*([field[axis] for axis in axes] for field in fields))


def _batched_axes(given: Any, count: int, names: tuple[str, ...] | None) -> list[int]:
    if isinstance(given, bool):
        return list(range(count * given))
    known: dict[Any, int] = {**{at: at for at in range(count)}, **{x: at for at, x in enumerate(names or ())}}
    listed = given if isinstance(given, list | tuple) else [given]
    if any(type(each) not in (int, str) or each not in known for each in listed):
        raise ValueError(
            f"data_parallel must be True, False, or axes of the mesh ({', '.join(map(repr, known))}), "
            f"but got {given!r}."
        )
    return sorted({known[each] for each in listed})


def _device_for(mesh: DeviceMesh | None, device: torch.device | None) -> torch.device:
    kind = (
        mesh.device_type
        if mesh
        else device.type
        if device
        else "cuda"
        if torch.cuda.is_available()
        else "cpu"
    )
    if kind not in ("cpu", "cuda") or (device is not None and device.type != kind):
        raise SnugfitError(f"The mesh must be on CUDA or the CPU, and on `device`, but it is on {kind}.")
    if kind == "cuda" and (device is None or device.index is None) and mesh is None:
        device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    device = concrete_device(device or torch.device(kind))
    if kind == "cuda":
        torch.cuda.set_device(device)  # NCCL works on the current one.
    return device
