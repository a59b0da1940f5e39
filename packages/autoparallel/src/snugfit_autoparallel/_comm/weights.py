"""A weight whose rows are divided among some ranks, and the operators that gather it and average its
gradient.

They are ordinary nodes, so gathering a weight again is recomputation. They know their weight by its shard's
memory and not by a number, as equal calls let repeated layers share one search.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit.internal.calls import Sealed, storage_id
from snugfit.internal.devices import hardware
from snugfit.internal.ranks import ON_DEMAND, finish, local_of, started, with_local
from snugfit.plugin import Cost, Derivative, OpCall, Rates, TensorMetadata
from snugfit_autoparallel import _torch_private as private
from snugfit_autoparallel._comm.courier import Courier, Errand, Petition
from snugfit_autoparallel._comm.operators import as_bytes, as_terms, stages

aten = torch.ops.aten
_LIBRARY = torch.library.Library(ON_DEMAND, "DEF")
_BY_STORAGE = weakref.WeakValueDictionary[tuple[int, str], "SharedWeight"]()


@dataclass(frozen=True)
class Sharers(Sealed):
    """The ranks that a weight is gathered from."""

    group: str
    """Empty while planning."""
    own: int
    rows: tuple[range, ...]
    """For each of them, in the group's order. None has any of a scalar, which all hold whole."""
    seconds: float
    """To gather it, and as long to reduce its gradient."""

    @property
    def longest(self) -> int:
        return max(map(len, self.rows))


def gathered(shard: Tensor, sharers: Sharers, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The rows of all, in `dtype` on `device`. The gradient is averaged over them."""
    count, longest = len(sharers.rows), sharers.longest
    if count == 1:
        return shard.to(device, dtype)
    overlaps = shard.device == device or shard.is_meta
    options = sharers.group, count, longest, dtype, device, sharers.seconds, overlaps, True
    slots: Tensor = getattr(torch.ops, ON_DEMAND).gather.default(shard, *options)
    if not shard.ndim:
        return slots
    pieces = sorted((rows.start, at * longest, len(rows)) for at, rows in enumerate(sharers.rows) if rows)
    if all(start - pieces[0][0] == slot for start, slot, _ in pieces):
        total = sum(map(len, sharers.rows))
        return slots if total == count * longest else slots[:total]
    return torch.cat([slots[slot : slot + length] for _, slot, length in pieces])


class SharedWeight(Sealed):
    """It can take part in its collectives at any time, for as long as it lives."""

    def __init__(self, weight: Tensor, sharers: Sharers, like: TensorMetadata) -> None:
        """`weight` is a DTensor. `like` has the dtype and device to compute in."""
        self._weight, self.sharers, self._like = weight, sharers, like
        self._courier = Courier.current()
        self._number = self._courier.enrol(self)
        self.follow()

    def follow(self) -> None:
        """Once its shard has moved."""
        self._shard = local_of(self._weight).detach()
        _BY_STORAGE[storage_id(self._shard), self.sharers.group] = self

    def gather(self, wait: bool) -> Tensor:
        shard, group, own, count = self._shard, self.sharers.group, self.sharers.own, len(self.sharers.rows)
        if not shard.ndim:
            return shard.to(self._like.device, self._like.dtype, copy=True)
        slots, longest = self._slots(), self.sharers.longest
        slots[own * longest :][: len(shard)].copy_(shard)
        if not slots.numel():
            return slots
        self._courier.ask(Petition(Errand.GATHER, self._number))

        def start(flat: Tensor) -> Tensor:
            private.FUNCTIONAL.all_gather_into_tensor_out(flat.chunk(count)[own], count, group, out=flat)
            return flat

        started(start, as_bytes(slots))
        if wait:
            finish(slots)
        return slots

    def reduce(self, gradient: Tensor, wait: bool) -> Tensor:
        """The sum for this rank's slot."""
        group, count, functional = self.sharers.group, len(self.sharers.rows), private.FUNCTIONAL
        shape = (self.sharers.longest, *gradient.shape[1:]) if gradient.ndim else ()
        if not gradient.numel():
            return gradient.new_empty(shape)
        self._courier.ask(Petition(Errand.REDUCE, self._number))
        if gradient.ndim:
            result = started(
                lambda x: functional.reduce_scatter_tensor(x, "sum", count, group), as_terms(gradient)
            )
        else:
            result = started(lambda x: functional.all_reduce(x, "sum", group), as_terms(gradient))
        if wait:
            finish(result)
        return result.view(gradient.dtype).view(shape)

    def serve(self, errand: int) -> Callable[[], object] | None:
        if errand == Errand.GATHER:
            self.gather(True)
            return None
        total = self.reduce(self._slots().zero_(), True)
        if self._courier.is_selective:
            return None
        own = (total[: len(self._shard)] if total.ndim else total).to(self._shard, copy=True)
        receive = partial(add_gradient, self._weight, own.div_(len(self.sharers.rows)))
        return receive if self._weight.grad is None else receive()

    def _slots(self) -> Tensor:
        return _slots_for(self._shard, len(self.sharers.rows), self.sharers.longest, *self._like[2:])


def add_gradient(weight: Any, local: Tensor) -> None:
    if private.has_hooks(weight):
        if weight.grad is None:  # Autograd would copy it, for which torch 2.11 gathers uneven shards.
            weight.grad = with_local(weight, torch.zeros_like(local))
        weight.backward(with_local(weight, local))
    elif weight.grad is None:
        weight.grad = with_local(weight, local)
    else:
        local_of(weight.grad).add_(local)


def _slots_for(shard: Tensor, count: int, longest: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((count * longest, *shard.shape[1:]) if shard.ndim else (), dtype=dtype, device=device)


def _call(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _averaged(emit: Any, total: Any, shard: TensorMetadata, count: int) -> Any:
    own = emit(aten.slice.Tensor, total, 0, 0, shard.shape[0]) if shard.shape else total
    return emit(
        aten.div.Tensor, emit(aten._to_copy.default, own, dtype=shard.dtype, device=shard.device), count
    )


def _pulled_back(emit: Any, gradient: Any, shard: Any, value: TensorMetadata, options: Sequence[Any]) -> Any:
    group, count, longest, seconds = options
    dense = emit(aten.contiguous.default, gradient)
    total = emit(
        getattr(torch.ops, ON_DEMAND).reduce.default, dense, shard, group, count, longest, seconds, True, True
    )
    return _averaged(emit, total, value, count)


def _options(named: dict[str, Any]) -> list[Any]:
    return [named[name] for name in ("group", "count", "longest", "seconds")]


def derivative_of(call: OpCall) -> Derivative | None:
    def backward(emit: Any, named: dict[str, Any], saved: Any, cotangents: Any, wanted: Any) -> list[Any]:
        return [_pulled_back(emit, cotangents[0], named["shard"], call["shard"], _options(named))]

    def forward(emit: Any, named: dict[str, Any]) -> tuple[Any, Any]:
        return emit(call.op, *named.values()), None

    return Derivative(backward, forward, Derivative(backward, forward)) if "dtype" in call.named() else None


def cost_of(call: OpCall, rates: Rates) -> Cost:
    shard, is_gather = call["shard"], "dtype" in call.named()
    dtype, device = (call["dtype"], call["device"]) if is_gather else call["gradient"][2:]
    whole = call["count"] * call["longest"] * shard._replace(shape=shard.shape[1:]).numel * dtype.itemsize
    copying = 0 if call["overlaps"] else shard.nbytes / hardware(device).link_bytes_per_second
    return Cost(0, whole * stages(call["group"], device), call["seconds"] + copying, is_monotonic=True)


def _keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.shard, ctx.options = inputs[0].detach(), [*inputs[1:4], inputs[6]]


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _pulled_back(_call, gradient, ctx.shard, TensorMetadata.of(ctx.shard), ctx.options), *[None] * 8


def _weight_of(shard: Tensor, group: str) -> SharedWeight:
    return _BY_STORAGE[storage_id(shard), group]


_PLACE, _TIMING = "str group, int count, int longest", "float seconds, bool overlaps, bool wait"
_LIBRARY.define(f"gather(Tensor shard, {_PLACE}, ScalarType dtype, Device device, {_TIMING}) -> Tensor")
_LIBRARY.define(f"reduce(Tensor gradient, Tensor shard, {_PLACE}, {_TIMING}) -> Tensor")
_LIBRARY.impl(
    "gather",
    lambda shard, group, *rest: _weight_of(shard, group).gather(rest[-1]),
    "CompositeExplicitAutograd",
)
_LIBRARY.impl(
    "reduce",
    lambda given, shard, group, *rest: _weight_of(shard, group).reduce(given, rest[-1]),
    "CompositeExplicitAutograd",
)
_register_fake = partial(torch.library.register_fake, lib=_LIBRARY)
_register_fake(f"{ON_DEMAND}::gather", lambda shard, group, *rest: _slots_for(shard, *rest[:4]))
_register_fake(
    f"{ON_DEMAND}::reduce",
    lambda given, shard, group, count, longest, *_: given.new_empty(
        (longest, *given.shape[1:]) if given.ndim else ()
    ),
)
torch.library.register_autograd(f"{ON_DEMAND}::gather", _backward, setup_context=_keep, lib=_LIBRARY)
