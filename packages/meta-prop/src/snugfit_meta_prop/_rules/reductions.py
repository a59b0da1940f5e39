"""Reductions: the kept dimensions are independent, and along a reduced one partial results combine.

Running totals are wider than the result, so that thousands of pieces round no worse than one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from snugfit._graph.axes import Emit
from snugfit._graph.layouts import HALF
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._operators import entry
from snugfit_meta_prop._rules.contractions import add_into
from snugfit_meta_prop._rules.rows import along_one_dim
from snugfit_meta_prop._rules.table import RULES, Apply, again, aten, dims_of, rule


@dataclass(frozen=True)
class _Reduced:
    """A reduction call, to be divided along `dim`."""

    call: OpCall
    output: TensorMetadata
    dims: list[int]
    keepdim: bool
    dim: int

    @property
    def source(self) -> TensorMetadata:
        return self.call.inputs[0]

    @property
    def count(self) -> int:
        return math.prod(self.source.shape[dim] for dim in self.dims)

    @property
    def name(self) -> str:
        return str(self.call.op.overloadpacket.__name__)

    def state(self, dtype: torch.dtype, start: float) -> tuple[TensorMetadata, float]:
        return self.output._replace(dtype=dtype), start

    def axis(self, apply: Apply, reduction: Reduction, positional: bool = False) -> Axis:
        return Axis(
            self.source.shape[self.dim], [Along(self.dim)], None, apply, reduction, positional=positional
        )

    def widened(self, emit: Emit, value: Any) -> Any:
        return emit(aten._to_copy.default, value, dtype=torch.float32) if self.source.dtype in HALF else value

    def result(self, emit: Emit, value: Any) -> Any:
        return emit(aten._to_copy.default, value, dtype=self.output.dtype)


_COMBINED: dict[Any, Callable[[_Reduced], Axis | None]] = {}


def total_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def _extreme(dtype: torch.dtype, largest: bool) -> float:
    """The value that loses to every other."""
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf
    if dtype == torch.bool:
        return not largest
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max


@entry(_COMBINED, "sum.default sum.dim_IntList mean.default mean.dim")
def _sum(reduced: _Reduced) -> Axis:
    dtype = torch.float32 if reduced.output.dtype in HALF else reduced.output.dtype

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        source = named["self"]
        if named["dtype"] in HALF and named["dtype"] != reduced.source.dtype:
            source = reduced.result(emit, source)
        return (emit(aten.sum.dim_IntList, source, reduced.dims, reduced.keepdim, dtype=dtype),)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        total = emit(aten.div.Tensor, state[0], reduced.count) if reduced.name == "mean" else state[0]
        return reduced.result(emit, total)

    return reduced.axis(apply, Reduction([reduced.state(total_dtype(dtype), 0)], add_into, finish))


def _folded(reduced: _Reduced, combine: Any, start: float) -> Axis:
    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        emit(aten.copy_.default, state[0], emit(combine, state[0], partial[0]))

    reduction = Reduction([reduced.state(reduced.output.dtype, start)], merge, lambda emit, state: state[0])
    return reduced.axis(lambda emit, named, part: (again(emit, reduced.call.op, named),), reduction)


@entry(_COMBINED, "amax.default amin.default max.default min.default any.default any.dim any.dims")
@entry(_COMBINED, "all.default all.dim all.dims")
def _extremum(reduced: _Reduced) -> Axis:
    largest = reduced.name in ("amax", "max", "any")
    start = int(not largest) if reduced.name in ("any", "all") else _extreme(reduced.output.dtype, largest)
    return _folded(reduced, aten.maximum.default if largest else aten.minimum.default, start)


@entry(_COMBINED, "max.dim min.dim argmax.default argmin.default")
def _extremum_and_index(reduced: _Reduced) -> Axis | None:
    """As in one kernel, the first of equal values wins, and NaN beats every number."""
    largest = "max" in reduced.name

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        value, index = emit(
            aten.max.dim if largest else aten.min.dim, named["self"], reduced.dim, reduced.keepdim
        )
        return value, emit(aten.add.Tensor, index, part.start)

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        not_better = emit(aten.le.Tensor if largest else aten.ge.Tensor, partial[0], state[0])
        stays = emit(aten.logical_or.default, not_better, emit(aten.isnan.default, state[0]))
        for best, new in zip(state, partial, strict=True):
            emit(aten.copy_.default, best, emit(aten.where.self, stays, best, new))

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        return state[1] if reduced.name.startswith("arg") else tuple(state)

    dtype = reduced.source.dtype
    state = [reduced.state(dtype, _extreme(dtype, largest)), reduced.state(torch.int64, 0)]
    return (
        reduced.axis(apply, Reduction(state, merge, finish), positional=True)
        if len(reduced.dims) == 1
        else None
    )


@entry(_COMBINED, "logsumexp.default")
def _logsumexp(reduced: _Reduced) -> Axis:
    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        piece = again(emit, reduced.call.op, named, self=reduced.widened(emit, named["self"]))
        return (emit(aten._to_copy.default, piece, dtype=torch.float64),)

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        emit(aten.copy_.default, state[0], emit(aten.logaddexp.default, state[0], partial[0]))

    state = [reduced.state(torch.float64, -math.inf)]
    return reduced.axis(apply, Reduction(state, merge, lambda emit, state: reduced.result(emit, state[0])))


@entry(_COMBINED, "linalg_vector_norm.default")
def _norm(reduced: _Reduced) -> Axis | None:
    order = reduced.call["ord"]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        piece = again(emit, reduced.call.op, named, self=reduced.widened(emit, named["self"]))
        return (emit(aten.pow.Tensor_Scalar, emit(aten._to_copy.default, piece, dtype=torch.float64), order),)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        return reduced.result(emit, emit(aten.pow.Tensor_Scalar, state[0], 1 / order))

    if order not in (1, 2) or reduced.call["dtype"] is not None:
        return None
    return reduced.axis(apply, Reduction([reduced.state(torch.float64, 0)], add_into, finish))


@entry(_COMBINED, "var.correction std.correction var_mean.correction std_mean.correction var.dim std.dim")
@entry(_COMBINED, "var.default std.default var_mean.dim")
def _variance(reduced: _Reduced) -> Axis:
    """Chan's update of a count, a mean and a sum of squared deviations, which never subtracts large sums."""
    named = reduced.call.named()
    correction = named.get("correction", named.get("unbiased"))
    freedom = max(reduced.count - (1 if correction is None else correction), 0)
    per_step = reduced.count // reduced.source.shape[reduced.dim]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        source, count = reduced.widened(emit, named["self"]), (part.stop - part.start) * per_step
        moments = emit(aten.var_mean.correction, source, reduced.dims, correction=0, keepdim=reduced.keepdim)
        return emit(aten.full.default, [], count, dtype=torch.float64, device=reduced.source.device), *moments

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        (count, squares, mean), (added, variance, new_mean) = state, partial
        emit(aten.add_.Tensor, count, added)
        shift = emit(aten.sub.Tensor, new_mean, mean)
        emit(aten.addcmul_.default, mean, shift, emit(aten.div.Tensor, added, count))
        spread = emit(aten.addcmul.default, variance, shift, emit(aten.sub.Tensor, new_mean, mean))
        emit(aten.addcmul_.default, squares, spread, added)

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        spread = emit(aten.div.Tensor, state[1], freedom)
        spread = reduced.result(emit, emit(aten.sqrt.default, spread) if "std" in reduced.name else spread)
        return (spread, reduced.result(emit, state[2])) if "mean" in reduced.name else spread

    scalar = TensorMetadata((), (), torch.float64, reduced.source.device)
    state = [(scalar, 0.0), reduced.state(torch.float64, 0), reduced.state(torch.float64, 0)]
    return reduced.axis(apply, Reduction(state, merge, finish))


def _reduction(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    named, source = call.named(), call.inputs[0]
    if named.get("dim") == [] and call.op in (aten.any.dims, aten.all.dims):
        return  # For these alone, no dimensions means none.
    dims, keepdim = dims_of(named.get("dim"), source.ndim), bool(named.get("keepdim"))
    kept = [dim for dim in range(source.ndim) if dim not in dims]
    for at, dim in enumerate(kept):
        yield Axis(source.shape[dim], [Along(dim)], Along(dim if keepdim else at))
    if call.op in _COMBINED and source.numel and not source.dtype.is_complex:
        for dim in dims:
            if axis := _COMBINED[call.op](_Reduced(call, output, dims, keepdim, dim)):
                yield axis


RULES.update(dict.fromkeys(_COMBINED, _reduction))
rule("prod.dim_int nansum.default median.dim count_nonzero.dim_IntList")(_reduction)


@rule("topk.default")
def _topk(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    yield from along_one_dim(call, output)
    source, largest, k = call.inputs[0], call["largest"], call["k"]
    if not source.ndim or not call["sorted"]:
        return
    dim = call["dim"] % source.ndim

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        values, order = emit(aten.sort.stable, named["self"], stable=True, dim=dim, descending=largest)
        return values, emit(aten.add.Tensor, order, part.start)

    def merge(emit: Emit, state: Sequence[Any], partial: Sequence[Any]) -> None:
        # The newcomers stand first, so that on a tie they displace the values that the state began with.
        values, indices = (
            emit(aten.cat.default, [emit(aten.slice.Tensor, new, dim, 0, k), best], dim)
            for best, new in zip(state, partial, strict=True)
        )
        values, order = emit(aten.sort.stable, values, stable=True, dim=dim, descending=largest)
        emit(aten.copy_.default, state[0], emit(aten.slice.Tensor, values, dim, 0, k))
        chosen = emit(aten.gather.default, indices, dim, emit(aten.slice.Tensor, order, dim, 0, k))
        emit(aten.copy_.default, state[1], chosen)

    loses = math.nan if source.dtype.is_floating_point and not largest else _extreme(source.dtype, largest)
    state = [(output, loses), (output._replace(dtype=torch.int64), 0)]
    reduction = Reduction(state, merge, lambda emit, state: tuple(state))
    yield Axis(source.shape[dim], [Along(dim)], None, apply, reduction, positional=True)
