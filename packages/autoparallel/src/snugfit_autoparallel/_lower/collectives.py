"""Runs collectives and routes on one rank.

Only the communication is inside the custom operators. Padding, permuting and slicing are ordinary
operators around them, so a trace sees every buffer.
"""

from __future__ import annotations

import contextlib
import math
import operator
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit_autoparallel import _torch_private
from snugfit_autoparallel._mesh import check_device_mesh
from snugfit_autoparallel._spec import Split
from snugfit_autoparallel._strategies.consistency import Route, padded_shape

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["Rank", "all_gather", "all_reduce", "follow", "recording", "redistribute"]

# Global, not thread-local: autograd runs a GPU's backward pass on a thread of its own.
_recordings: dict[object, list[tuple[str, int, int]]] = {}

# On two busy cores it took up to 4 ms.
_MOST_RELEASE_SECONDS = 1.0
# Neither gloo nor NCCL adds these.
_SUMMED_AS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}


@dataclass(frozen=True)
class Rank(Sealed):
    """One place in a mesh. `groups` names the process group of each axis, and is empty while planning."""

    mesh_shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    groups: tuple[str, ...] = ()

    @classmethod
    def of(cls, device_mesh: DeviceMesh) -> Rank:
        check_device_mesh(device_mesh)
        coordinate = tuple(device_mesh.get_coordinate() or ())
        groups = [device_mesh.get_group(axis) for axis in range(device_mesh.ndim)]
        layout = device_mesh.mesh
        # Collectives order their pieces by rank in the group, and a group sorts its ranks.
        if any(bool((layout.diff(dim=axis) < 0).any()) for axis in range(layout.ndim)):
            raise ValueError(
                f"The ranks of a device mesh must ascend along each axis, but they are {layout.tolist()}. "
                "Make the mesh with init_device_mesh."
            )
        return cls(tuple(device_mesh.shape), coordinate, tuple(group.group_name for group in groups))


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[str, int, int]]]:
    """Lists the `(kind, axis, nbytes)` of each collective that any thread of this process executes."""
    key = object()
    _recordings[key] = []
    try:
        yield _recordings[key]
    finally:
        del _recordings[key]


def follow(tensor: Tensor, route: Route, rank: Rank) -> Tensor:
    """This rank's piece after `route`. Not differentiable.

    No steps give `tensor` itself, and slices alone a view of it. Any other result is contiguous, with a
    storage of its own size.
    """
    if not route.steps:
        return tensor
    place = (route.shape, rank.mesh_shape, rank.coordinate)
    before = route.steps[0].before.local_shape(*place)
    if tensor.shape != before:
        raise ValueError(
            f"The rank at {rank.coordinate} should hold a piece of shape {before} of a tensor "
            f"{route.shape} sharded {route.steps[0].before}, but got {tuple(tensor.shape)}."
        )
    tensor, is_view = _detached(tensor), True
    # One variable holds each buffer in turn, so each dies once the next is made.
    for step in route.steps:
        old, new = step.before.placements[step.axis], step.after.placements[step.axis]
        pieces, after = rank.mesh_shape[step.axis], step.after.local_shape(*place)
        if step.kind == "slice":
            assert isinstance(new, Split)
            start = rank.coordinate[step.axis] * new.piece_length(before[new.dim], pieces)
            if after != before:
                tensor = tensor.narrow(new.dim, min(start, before[new.dim]), after[new.dim])
                tensor = tensor if is_view else _copied(tensor)
        else:
            tensor = _padded(tensor, padded_shape(before, after, old, new, pieces))
            if isinstance(new, Split):
                length = tensor.shape[new.dim] // pieces
                tensor = tensor.unflatten(new.dim, (pieces, length)).movedim(new.dim, 0)
            tensor = tensor.contiguous()
            tensor = _communicate(step.kind, tensor, step.axis, rank)
            if isinstance(old, Split):
                tensor = tensor.movedim(0, old.dim).contiguous().flatten(old.dim, old.dim + 1)
            tensor, is_view = _trimmed(tensor, after), False
        before = after
    return tensor


def all_reduce(tensor: Tensor, axes: Iterable[int], rank: Rank) -> Tensor:
    """The sum over the ranks on `axes`. Not differentiable."""
    tensor = _detached(tensor)
    for axis in _wide_axes(axes, rank):
        tensor = _communicate("all_reduce", tensor.contiguous(), axis, rank)
    return tensor


def all_gather(tensor: Tensor, axes: Iterable[int], rank: Rank) -> Tensor:
    """The tensors of the ranks on `axes`, along a new dimension 0, in mesh order. Not differentiable."""
    tensor, shape, wide = _detached(tensor), tensor.shape, _wide_axes(axes, rank)
    for axis in reversed(wide):
        tensor = _communicate("all_gather", tensor.contiguous(), axis, rank)
    return tensor.view(math.prod(rank.mesh_shape[axis] for axis in wide), *shape)


def redistribute(tensor: Tensor, forward: Route, backward: Route | None, rank: Rank) -> Tensor:
    """Follows `forward`. The gradient follows `backward`; with None the result needs no gradient."""
    if backward is None:
        return follow(_detached(tensor), forward, rank)
    if not forward.steps and not backward.steps:
        return tensor
    result: Tensor = _Redistribute.apply(tensor, forward, backward, rank)
    return result


class _Redistribute(torch.autograd.Function, Sealed):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Route, backward: Route, rank: Rank) -> Tensor:
        ctx.route, ctx.rank = backward, rank
        result = follow(tensor, forward, rank)
        # Autograd forbids writing to a view made in here. That protects the input; a new buffer needs none.
        return result.detach() if forward.communicates else result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return follow_back(gradient, ctx.route, ctx.rank), None, None, None


def follow_back(gradient: Tensor, route: Route, rank: Rank) -> Tensor:
    """A gradient may become `.grad`, so it must not pin a larger storage."""
    result = follow(gradient, route, rank)
    return _copied(result) if result.shape != gradient.shape and not route.communicates else result


def _wide_axes(axes: Iterable[int], rank: Rank) -> list[int]:
    axes = sorted(set(axes))
    if any(not 0 <= axis < len(rank.mesh_shape) for axis in axes):
        raise ValueError(f"A mesh of shape {rank.mesh_shape} does not have all of the axes {axes}.")
    return [axis for axis in axes if rank.mesh_shape[axis] > 1]


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _copied(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    if tensor.numel() == 0:
        return tensor.new_zeros(shape)
    amounts = [side for dim in reversed(range(len(shape))) for side in (0, shape[dim] - tensor.shape[dim])]
    return torch.constant_pad_nd(tensor, amounts)


def _trimmed(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    for dim, length in enumerate(shape):
        if tensor.shape[dim] != length:
            tensor = tensor.narrow(dim, 0, length)
    return _copied(tensor)


def _communicate(kind: str, tensor: Tensor, axis: int, rank: Rank) -> Tensor:
    group = rank.groups[axis] if rank.groups else ""
    result: Tensor = _OPERATORS[kind](tensor, group, axis, rank.mesh_shape[axis])
    return result


@contextlib.contextmanager
def _executing(
    kind: str, group: str, axis: int, nbytes: int, *buffers: Tensor
) -> Iterator[dist.ProcessGroup]:
    if not group:
        raise SnugfitError(
            f"The {kind} on mesh axis {axis} got real tensors, but this rank was made for planning and has "
            "no process group. Run it with a DeviceMesh."
        )
    try:
        process_group = _torch_private.process_group(group)
    except (RuntimeError, ValueError) as error:
        raise SnugfitError(
            f"The {kind} on mesh axis {axis} needs the process group {group!r}, which does not exist. "
            "It was destroyed, or belongs to another process."
        ) from error
    try:
        with _until_released(buffers):
            yield process_group
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise SnugfitError(
            f"The {kind} of {nbytes:,} bytes on mesh axis {axis} failed. A rank has probably died, or did "
            f"not reach this collective in time: look at the other ranks' logs. The backend said: {error}"
        ) from error
    for each in list(_recordings.values()):
        each.append((kind, axis, nbytes))


@contextlib.contextmanager
def _until_released(buffers: Sequence[Tensor]) -> Iterator[None]:
    """Gloo's thread may hold a collective's tensors for a moment after it ends. A plan frees them at once."""
    on_cpu = [each for each in buffers if each.is_cpu]
    before = list(map(_torch_private.holders_of, on_cpu))
    yield
    deadline = time.monotonic() + _MOST_RELEASE_SECONDS
    while (
        any(map(operator.gt, map(_torch_private.holders_of, on_cpu), before)) and time.monotonic() < deadline
    ):
        time.sleep(0)


def _flat(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, which a view as another dtype refuses.
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def _as_bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


def _as_terms(tensor: Tensor) -> Tensor:
    flat = _flat(tensor)
    return flat.view(torch.uint8 if flat.dtype == torch.bool else flat.dtype.to_real())


def _sum_of(dtype: torch.dtype) -> Any:
    return dist.ReduceOp.MAX if dtype == torch.bool else dist.ReduceOp.SUM


# All ranks of a group pass the same shape, so they agree on skipping an empty tensor.


@torch.library.custom_op("snugfit_collectives::all_gather", mutates_args=())
def _all_gather(tensor: Tensor, group: str, axis: int, size: int) -> Tensor:
    result = tensor.new_empty((size, *tensor.shape))
    if tensor.numel():
        with _executing("all_gather", group, axis, result.nbytes, result, tensor) as ranks:
            _torch_private.all_gather_single(_as_bytes(result), _as_bytes(tensor), group=ranks)
    return result


@torch.library.custom_op("snugfit_collectives::all_to_all", mutates_args=())
def _all_to_all(tensor: Tensor, group: str, axis: int, size: int) -> Tensor:
    result = tensor.new_empty(tensor.shape)
    if tensor.numel():
        with _executing("all_to_all", group, axis, tensor.nbytes * size, result, tensor) as ranks:
            dist.all_to_all_single(_as_bytes(result), _as_bytes(tensor), group=ranks)
    return result


@torch.library.custom_op("snugfit_collectives::all_reduce", mutates_args=())
def _all_reduce(tensor: Tensor, group: str, axis: int, size: int) -> Tensor:
    dtype = _SUMMED_AS.get(tensor.dtype, tensor.dtype)
    result = tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
    if tensor.numel():
        with _executing("all_reduce", group, axis, tensor.nbytes, result) as ranks:
            dist.all_reduce(_as_terms(result), _sum_of(dtype), ranks)
    return result.to(tensor.dtype)


@torch.library.custom_op("snugfit_collectives::reduce_scatter", mutates_args=())
def _reduce_scatter(tensor: Tensor, group: str, axis: int, size: int) -> Tensor:
    dtype = _SUMMED_AS.get(tensor.dtype, tensor.dtype)
    result = tensor.new_empty(tensor.shape[1:], dtype=dtype)
    if tensor.numel():
        terms = _as_terms(tensor.to(dtype))
        with _executing("reduce_scatter", group, axis, tensor.nbytes, result, terms) as ranks:
            _torch_private.reduce_scatter_single(_as_terms(result), terms, _sum_of(dtype), ranks)
    return result.to(tensor.dtype)


_all_gather.register_fake(lambda tensor, group, axis, size: tensor.new_empty((size, *tensor.shape)))
_all_to_all.register_fake(lambda tensor, group, axis, size: tensor.new_empty(tensor.shape))
_all_reduce.register_fake(lambda tensor, group, axis, size: tensor.new_empty(tensor.shape))
_reduce_scatter.register_fake(lambda tensor, group, axis, size: tensor.new_empty(tensor.shape[1:]))

_OPERATORS = {
    "all_gather": _all_gather,
    "all_to_all": _all_to_all,
    "all_reduce": _all_reduce,
    "reduce_scatter": _reduce_scatter,
}
