"""One spelling for the views, casts and constants in autograd's formulas: the one that has axis rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import has_strides, is_contiguous, memory_order
from snugfit.internal.operators import operators, positional
from snugfit.plugin import TensorMetadata
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten
Named = dict[str, Any]

SPELLINGS: dict[Any, Callable[[Emitter, Named, Any], Any]] = {}
"""Each emits a call, from its arguments by name and the metadata of its result."""
_spelling = partial(entry, SPELLINGS)


def filled(emit: Emitter, like: TensorMetadata, value: Any) -> fx.Node:
    """A dense tensor whose dimensions lie in memory as those of `like` do. None leaves it uninitialised."""
    order = list(range(like.ndim)) if is_contiguous(like) or 0 in like.stride else memory_order(like)
    shape, options = [like.shape[dim] for dim in order], {"dtype": like.dtype, "device": like.device}
    if value is None:
        dense = emit.one(aten.empty.memory_format, shape, **options)
    else:
        dense = emit.one(aten.full.default, shape, value, **options)
    return emit.permute(dense, [order.index(dim) for dim in range(like.ndim)])


def spread(emit: Emitter, like: TensorMetadata, value: Any) -> fx.Node:
    """One number, expanded to the shape of `like`."""
    number = emit.one(aten.full.default, [], value, dtype=like.dtype, device=like.device)
    return emit.one(aten.expand.default, number, list(like.shape))


def laid_out_like(emit: Emitter, node: fx.Node, like: TensorMetadata) -> fx.Node:
    same = has_strides(emit.value(node), like.stride) or not like.numel
    return node if same else emit.copy(node, memory_order(like))


def summed_to(emit: Emitter, node: fx.Node, like: TensorMetadata) -> fx.Node:
    """The gradient of a tensor that was broadcast."""
    shape = emit.value(node).shape
    own = (1,) * (len(shape) - like.ndim) + like.shape
    if dims := [dim for dim, size in enumerate(shape) if size != own[dim]]:
        node = emit.one(aten.sum.dim_IntList, node, dims, True)
    return emit.cast(emit.reshape(node, like.shape), like.dtype)


@_spelling("view.default _unsafe_view.default _reshape_alias.default alias.default detach.default")
@_spelling("unsqueeze.default squeeze.default squeeze.dim squeeze.dims lift_fresh.default")
def _reshape(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    return emit.reshape(named["self"], output.shape)


@_spelling("expand.default")
def _expand(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    source: fx.Node = named["self"]
    same = emit.value(source).shape == output.shape
    return source if same else emit.one(aten.expand.default, source, list(output.shape))


@_spelling("t.default transpose.int")
def _transpose(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    order, a, b = list(range(output.ndim)), named.get("dim0", 0), named.get("dim1", -1)
    if order:
        order[a], order[b] = order[b], order[a]
    return emit.permute(named["self"], order)


@_spelling("permute.default")
def _permute(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    return emit.permute(named["self"], [dim % output.ndim for dim in named["dims"]])


@_spelling("split.Tensor split_with_sizes.default unsafe_split.Tensor unsafe_split_with_sizes.default")
def _pieces(emit: Emitter, named: Named, outputs: list[TensorMetadata]) -> list[fx.Node]:
    dim, start, pieces = named["dim"], 0, []
    for output in outputs:
        pieces.append(emit.one(aten.slice.Tensor, named["self"], dim, start, start + output.shape[dim]))
        start += output.shape[dim]
    return pieces


@_spelling("unbind.int")
def _unbind(emit: Emitter, named: Named, outputs: list[TensorMetadata]) -> list[fx.Node]:
    return [emit.one(aten.select.int, named["self"], named["dim"], at) for at in range(len(outputs))]


@_spelling("_to_copy.default")
def _cast(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    options: Named = {"dtype": output.dtype}
    if output.device != emit.value(named["self"]).device:
        options.update(device=output.device)
    if named["memory_format"] not in (None, torch.preserve_format):
        options.update(memory_format=named["memory_format"])
    return emit.one(aten._to_copy.default, named["self"], **options)


@_spelling("copy.default")
def _copy(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    """`aten.copy` keeps the old values alive, and clones the whole storage of a view."""
    source = emit.one(aten.expand.default, named["src"], list(output.shape))
    options = {"dtype": output.dtype, "device": output.device, "memory_format": torch.contiguous_format}
    return emit.one(aten._to_copy.default, source, **options)


def _scattering(op: Any, emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    """The kernel starts by copying its first argument, so a constant need not be written out before."""
    base = named["self"]
    if base.target is aten.full.default:
        named = {**named, "self": spread(emit, emit.value(base), base.args[1])}
    args, kwargs = positional(op, {each.name: named[each.name] for each in op._schema.arguments})
    return emit.one(op, *args, **kwargs)


for _op in operators("scatter.src scatter_add.default index_add.default index_put.default"):
    SPELLINGS[_op] = partial(_scattering, _op)
SPELLINGS[aten._index_put_impl.default] = SPELLINGS[aten.index_put.default]


def _aligning(op: Any, emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    """Of two operands that lie differently, these kernels follow another than the meta device does."""
    cotangent, other = (each for each in named.values() if isinstance(each, fx.Node))
    given, like = emit.value(cotangent), emit.value(other)

    def order(value: TensorMetadata) -> list[int]:
        return [dim for dim in memory_order(value) if given.shape[dim] > 1 and given.stride[dim]]

    if given.shape == like.shape and order(given) != order(like):
        named = {**named, "grad_output": emit.copy(cotangent, memory_order(like))}
    args, kwargs = positional(op, named)
    return emit.one(op, *args, **kwargs)


for _op in operators(
    "threshold_backward elu_backward softplus_backward hardswish_backward hardtanh_backward "
    "hardsigmoid_backward _log_softmax_backward_data"
):
    SPELLINGS[_op] = partial(_aligning, _op)


# Metadata has no place for the bits that make these lazy.
@_spelling("_conj.default")
def _conjugate(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    return emit.one(aten.conj_physical.default, named["self"])


@_spelling("_neg_view.default")
def _negative(emit: Emitter, named: Named, output: TensorMetadata) -> fx.Node:
    return emit.one(aten.neg.default, named["self"])


def _constants(names: str, value: Callable[[Named], Any]) -> None:
    _spelling(names)(lambda emit, named, output: filled(emit, output, value(named)))


_constants("zeros.default new_zeros.default zeros_like.default zero.default", lambda named: 0)
_constants("_efficientzerotensor.default", lambda named: 0)
_constants("ones.default new_ones.default ones_like.default", lambda named: 1)
_constants("full.default new_full.default full_like.default", lambda named: named["fill_value"])
_constants("fill.Scalar", lambda named: named["value"])
_constants("scalar_tensor.default", lambda named: named["s"])
_constants("new_empty.default empty_like.default new_empty_strided.default", lambda named: None)
