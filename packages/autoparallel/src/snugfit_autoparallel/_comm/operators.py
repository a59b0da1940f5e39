"""The collectives on activations, as operators on top of torch's functional ones.

Padding, permuting and slicing are ordinary operators around them, so a trace sees every buffer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit import SnugfitError
from snugfit.internal.ranks import ORDERED, finish, started
from snugfit.internal.sizes import from_torch, in_numbers
from snugfit.plugin import Cost, OpCall
from snugfit_autoparallel import _torch_private as private
from snugfit_autoparallel._comm.courier import Courier, Errand, Petition, digest
from snugfit_autoparallel._comm.rank import Rank

_LIBRARY = torch.library.Library(ORDERED, "DEF")
# Global, not thread-local: autograd runs a GPU's backward pass on a thread of its own.
_recordings: dict[object, list[tuple[str, int, int]]] = {}
# Neither gloo nor NCCL adds these.
_SUMMED_AS = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}
_SUMS = ("all_reduce", "reduce_scatter")


@contextlib.contextmanager
def recording() -> Iterator[list[tuple[str, int, int]]]:
    """Lists the `(kind, axis, nbytes)` of each collective that any thread of this process executes."""
    key = object()
    _recordings[key] = []
    try:
        yield _recordings[key]
    finally:
        del _recordings[key]


def communicate(kind: str, tensor: Tensor, axis: int, rank: Rank, step: int = 0) -> Tensor:
    """`tensor` is contiguous. A gather joins along the first dimension, and a scatter or an exchange
    has an entry there for each rank.

    A "rotate" gives the tensor of the rank that is `step` places before this one, and a "broadcast"
    that of the first.
    """
    size, wide = rank.mesh_shape[axis], _SUMMED_AS.get(tensor.dtype) if kind in _SUMS else None
    given = tensor if wide is None else tensor.to(wide)
    nbytes = in_numbers(from_torch(given.numel())) * given.itemsize
    seconds = rank.seconds(kind, axis, whole_bytes(kind, nbytes, size))
    group = rank.groups[axis] if rank.groups else ""
    operator = getattr(getattr(torch.ops, ORDERED), kind).default
    result: Tensor = operator(given, group, axis, size, step, seconds, True, True)
    return result if wide is None else result.to(tensor.dtype)


def whole_bytes(kind: str, operand_bytes: int, size: int) -> int:
    """As `Mesh.seconds` takes them."""
    return operand_bytes * (1 if kind in (*_SUMS, "broadcast") else size)


def stages(group: str, device: torch.device) -> bool:
    """Gloo gathers and scatters in a whole buffer of its own. NCCL's are of a fixed size, outside torch."""
    if group not in Courier.current().groups:
        return device.type == "cpu"
    return f"{device.type}:gloo" in dist.get_backend_config(private.process_group(group))


def cost_of(call: OpCall) -> Cost:
    kind, tensor = call.op.overloadpacket.__name__, call.inputs[0]
    is_staged = kind in ("all_gather", "reduce_scatter") and stages(call["group"], tensor.device)
    size = whole_bytes(kind, tensor.nbytes, call["size"]) * is_staged
    return Cost(0, size, call["seconds"], is_monotonic=True)


def as_bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


def as_terms(tensor: Tensor) -> Tensor:
    flat = _flat(tensor)
    return flat.view(torch.uint8 if flat.dtype == torch.bool else flat.dtype.to_real())


def _flat(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element may have any stride, which a view as another dtype refuses.
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def _shape_after(kind: str, tensor: Tensor, size: int) -> tuple[int, ...]:
    if kind == "all_gather":
        return size * tensor.shape[0], *tensor.shape[1:]
    return tuple(tensor.shape[kind == "reduce_scatter" :])


def _starter(kind: str, tensor: Tensor, group: str, size: int, step: int) -> Callable[[Tensor], Tensor]:
    functional, total = private.FUNCTIONAL, "max" if tensor.dtype == torch.bool else "sum"
    if kind == "all_gather":
        # The form that makes its own result takes a coalesced route, on which gloo crashes with CUDA tensors.
        return lambda flat: functional.all_gather_into_tensor_out(
            flat, size, group, out=flat.new_empty(size * len(flat))
        )
    if kind == "all_reduce":
        return lambda flat: functional.all_reduce(flat, total, group)
    if kind == "reduce_scatter":
        return lambda flat: functional.reduce_scatter_tensor(flat, total, size, group)
    if kind == "broadcast":
        return lambda flat: functional.broadcast(flat, 0, group)
    taken = sent = [tensor.nbytes // size] * size
    if kind == "rotate":
        own = list(Courier.current().groups[group]).index(dist.get_rank())
        taken, sent = (
            [tensor.nbytes * (at == (own + way) % size) for at in range(size)] for way in (-step, step)
        )
    return lambda flat: functional.all_to_all_single(flat, taken, sent, group)


def _run(kind: str, tensor: Tensor, group: str, axis: int, size: int, step: int, *timing: Any) -> Tensor:
    shape, courier = _shape_after(kind, tensor, size), Courier.current()
    if not tensor.numel():  # All ranks of a group pass the same shape, so they agree on this.
        return tensor.new_empty(shape)
    if group not in courier.groups:
        raise SnugfitError(
            f"The {kind} on mesh axis {axis} needs a process group that does not exist. It was destroyed, or "
            "this rank was made for planning. Run it with a DeviceMesh."
        )
    blank = partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    subject = digest((courier.groups[group], kind, tensor.shape, tensor.dtype, step))
    courier.ask(
        Petition(Errand.SHARE, subject, size), lambda: _run(kind, blank(), group, axis, size, step, True)
    )
    start = _starter(kind, tensor, group, size, step)
    result = started(start, as_terms(tensor) if kind in _SUMS else as_bytes(tensor))
    for each in list(_recordings.values()):
        each.append((kind, axis, whole_bytes(kind, tensor.nbytes, size)))
    if timing[-1]:
        finish(result)
    return result.view(tensor.dtype).view(shape)


def _fake(kind: str, tensor: Tensor, group: str, axis: int, size: int, *_: Any) -> Tensor:
    return tensor.new_empty(_shape_after(kind, tensor, size))


for _kind in ("all_gather", "all_to_all", "rotate", "broadcast", *_SUMS):
    _arguments = (
        "Tensor tensor, str group, int axis, int size, int step, float seconds, bool overlaps, bool wait"
    )
    _LIBRARY.define(f"{_kind}({_arguments}) -> Tensor")
    _LIBRARY.impl(_kind, partial(_run, _kind), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{ORDERED}::{_kind}", partial(_fake, _kind), lib=_LIBRARY)
