"""Reductions: the kept dimensions are independent, and along a reduced one partial results combine."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from snugfit.internal.layouts import HALF, dense_strides
from snugfit.internal.operators import Emit, infer, operators
from snugfit.plugin import Along, Axis, OpCall, Part, Reduction, TensorMetadata
from snugfit_meta_prop._tables.axes import RULES, Apply, add_into, again, dims_of, merge_moments, rule
from snugfit_meta_prop._tables.costs import (
    BEYOND_TRACED,
    TEMPORARIES,
    Outputs,
    Perhaps,
    copies,
    is_on_cpu,
    largest,
    perhaps,
    wide_itemsize,
)
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten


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
    return torch.promote_types(dtype, torch.float64) if dtype.is_floating_point or dtype.is_complex else dtype


def extreme_value(dtype: torch.dtype, largest: bool) -> float:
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
    start = (
        int(not largest) if reduced.name in ("any", "all") else extreme_value(reduced.output.dtype, largest)
    )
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
    state = [reduced.state(dtype, extreme_value(dtype, largest)), reduced.state(torch.int64, 0)]
    axis = reduced.axis(apply, Reduction(state, merge, finish), positional=True)
    return axis if len(reduced.dims) == 1 else None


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
    named = reduced.call.named()
    correction = named.get("correction", named.get("unbiased"))
    freedom = max(reduced.count - (1 if correction is None else correction), 0)
    per_step = reduced.count // reduced.source.shape[reduced.dim]

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        source, count = reduced.widened(emit, named["self"]), (part.stop - part.start) * per_step
        moments = emit(aten.var_mean.correction, source, reduced.dims, correction=0, keepdim=reduced.keepdim)
        return emit(aten.full.default, [], count, dtype=torch.float64, device=reduced.source.device), *moments

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        spread = emit(aten.div.Tensor, state[1], freedom)
        spread = reduced.result(emit, emit(aten.sqrt.default, spread) if "std" in reduced.name else spread)
        return (spread, reduced.result(emit, state[2])) if "mean" in reduced.name else spread

    scalar = TensorMetadata((), (), torch.float64, reduced.source.device)
    state = [(scalar, 0.0), reduced.state(torch.float64, 0), reduced.state(torch.float64, 0)]
    return reduced.axis(apply, Reduction(state, merge_moments, finish))


def _reduction(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    named, source = call.named(), call.inputs[0]
    if named.get("dim") == [] and call.op in (aten.any.dims, aten.all.dims):
        return  # For these alone, no dimensions means none.
    dims, keepdim = dims_of(named.get("dim"), source.ndim), bool(named.get("keepdim"))
    kept = [dim for dim in range(source.ndim) if dim not in dims]
    for at, dim in enumerate(kept):
        yield Axis(source.shape[dim], [Along(dim)], Along(dim if keepdim else at))
    adds = _COMBINED.get(call.op) is _sum and output.dtype == source.dtype
    if call.op in _COMBINED and source.numel and (adds or not source.dtype.is_complex):
        for dim in dims:
            if axis := _COMBINED[call.op](_Reduced(call, output, dims, keepdim, dim)):
                yield axis


RULES.update(dict.fromkeys(_COMBINED, _reduction))
rule("prod.dim_int nansum.default median.dim count_nonzero.dim_IntList")(_reduction)


_WIDENS_HALF_ON_CPU = set(operators("mean linalg_vector_norm"))
_SUMS = set(operators("sum.default sum.dim_IntList"))
_WANTS_CONTIGUOUS = set(operators("max.default min.default aminmax"))
_WIDE_STATE = set(operators("var std var_mean std_mean argmax argmin max.dim min.dim aminmax"))
MOST_BLOCKS = 2200
_FLATTENS = set(operators("argmax argmin"))
_KEEPS_DTYPE = set(operators("argmax argmin var std var_mean std_mean"))
_TESTS = set(operators("any all"))


def reduction_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    cuda, named = source.device.type == "cuda", call.named()
    if source.dtype.is_complex and not output.dtype.is_complex:  # It may work on the parts or the magnitudes.
        whole = [2 * source.numel * output.dtype.itemsize] * (3 if named.get("dtype") else 1)
        return perhaps([*whole, *[output.nbytes] * 4, *_staging(call, output) * cuda])
    converts = source.dtype != output.dtype and call.op not in _KEEPS_DTYPE
    if cuda and (call.op in _TESTS or (source.dtype in HALF and output.dtype == torch.float32)):
        converts = False
    sizes = [source.numel * output.dtype.itemsize] * converts
    if named.get("dim") is None and (call.op in _FLATTENS or call.op in _WANTS_CONTIGUOUS):
        sizes += perhaps(copies([source])) if call.op in _FLATTENS else copies([source])
    if cuda:
        return sizes + perhaps(_staging(call, output))
    if source.dtype in HALF and (call.op in _WIDENS_HALF_ON_CPU or (not converts and _sums_apart(call))):
        widened = [4 * source.numel, 4 * output.numel]
        sizes += perhaps(widened) if "ord" in named else widened
    elif source.dtype in HALF and call.op in _SUMS:
        sizes += [Perhaps(4 * output.numel)]
    return [*sizes, 16 * torch.get_num_threads()]


@entry(TEMPORARIES, "norm.ScalarOpt_dim")
def _old_norm_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return perhaps([*reduction_temporaries(call, outputs), 2 * outputs[0].nbytes])


@entry(TEMPORARIES, "count_nonzero")
def _count_nonzero_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It sums a mask, as int64. Only the CPU's count of all elements has a kernel of its own."""
    source, dims = call.inputs[0], call["dim"]
    if source.device.type == "cpu" and dims in (None, [], ()):
        return [8 * torch.get_num_threads()]
    mask = [source.numel] * (source.dtype != torch.bool)
    dense = OpCall(call.op, (source._replace(stride=dense_strides(source.shape)), dims))
    stages = () if is_on_cpu(outputs) else (_staging(each, outputs[0]) for each in (call, dense))
    staging = largest(stages, source.device)
    return [*mask, 8 * source.numel, *perhaps([source.numel - sum(mask), *staging])]


def _sums_apart(call: OpCall) -> bool:
    """Whether this is a sum over dimensions that do not merge into one."""
    if call.op not in _SUMS:
        return False
    source = call.inputs[0]
    dims = call.named().get("dim") or range(source.ndim)
    spans = sorted(
        (source.stride[dim], source.shape[dim]) for dim in dims if source.ndim and source.shape[dim] > 1
    )
    return any(step * size != outer for (step, size), (outer, _) in pairwise(spans))


def _staging(call: OpCall, output: TensorMetadata) -> list[int]:
    """CUDA blocks that share an output meet in a buffer, once each thread has 256 values to reduce."""
    source, dims = call.inputs[0], call.named().get("dim")
    dims = [dims] if isinstance(dims, int) else dims
    count = source.numel // max(output.numel, 1)
    state = 32 if call.op in _WIDE_STATE else max(wide_itemsize(output), source.dtype.itemsize)
    innermost = min(
        range(source.ndim), key=lambda dim: (source.shape[dim] < 2, source.stride[dim]), default=0
    )
    if not dims or innermost in [dim % max(source.ndim, 1) for dim in dims]:
        return [state * (output.numel + 2 * MOST_BLOCKS + source.numel // 8192), 4 * output.numel] * (
            count >= 8192
        )
    # Threads of a block hold different outputs, and the buffer has a slot for each of them, for each output.
    width = min(1 << (output.numel - 1).bit_length(), 128)
    height = max(512 // width, 4)
    blocks = min(
        -(-count // (16 * height)), max(MOST_BLOCKS * width // max(output.numel, 1), count // 1024) + 1
    )
    return [state * output.numel * width * blocks, 4 * output.numel] * (count >= 256 * height and blocks > 1)


@entry(TEMPORARIES, "logsumexp.default")
def _logsumexp_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    source, output = call.inputs[0], outputs[0]
    whole = source._replace(dtype=output.dtype, stride=dense_strides(source.shape))
    summed = (OpCall(torch.ops.aten.sum.dim_IntList, (each, call["dim"])) for each in (source, whole))
    summing = largest((reduction_temporaries(each, outputs) for each in summed), source.device)
    converted = [whole.nbytes] * (source.dtype != output.dtype)
    return [whole.nbytes, *converted, *perhaps([*[output.numel * wide_itemsize(output)] * 4, *summing])]


@entry(BEYOND_TRACED, "max.default min.default median.default nanmedian.default")
def _counted_beyond_traced(call: OpCall, largest: TensorMetadata) -> int:
    """The ties are counted in int64."""
    return 2 * largest.numel


@derivative("mean.default mean.dim")
def _mean_derivative(site: Site) -> Linearised | None:
    """The cotangent is divided before it is expanded, so that the gradient is a view."""
    emit, source, output = site.emit, site.call.inputs[0], infer(site.call).output
    if site.form is Form.EAGER or not source.numel or source.dtype.is_complex != output.dtype.is_complex:
        return None
    dims = dims_of(site.named.get("dim"), source.ndim)

    def pull_back(cotangents: Gradients) -> Gradients:
        share = emit.cast(emit(aten.div.Tensor, cotangents[0], source.numel // output.numel), source.dtype)
        kept = emit.reshape(share, [1 if dim in dims else size for dim, size in enumerate(source.shape)])
        return [emit.one(aten.expand.default, kept, list(source.shape))]

    return Linearised(site.forward(), pull_back)
