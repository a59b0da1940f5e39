"""One spelling for each kind of view, cast and constant, so that later stages need few rules.

`view` becomes `reshape`, which is still right if a real stride differs from the predicted one. Operators
that read only a tensor's shape or dtype lose that tensor as an input, so that they do not keep it alive.
"""

from collections.abc import Callable
from typing import Any

import torch

from snugfit.internal.layouts import is_contiguous
from snugfit.internal.operators import operators
from snugfit.plugin import TensorMetadata

aten = torch.ops.aten

Spelling = tuple[Any, tuple[Any, ...], dict[str, Any]]
Rule = Callable[[dict[str, Any], TensorMetadata, Any], Spelling | list[Spelling] | None]
"""From arguments by name, the first input's metadata and the output's. None keeps the call as it is."""


def _reshape(named: dict[str, Any], source: TensorMetadata, output: TensorMetadata) -> Spelling:
    return aten.reshape.default, (named["self"], list(output.shape)), {}


def _expand(named: dict[str, Any], source: TensorMetadata, output: TensorMetadata) -> Spelling:
    return aten.expand.default, (named["self"], list(output.shape)), {}


def _permute(order: Callable[[dict[str, Any], list[int]], list[int]]) -> Rule:
    def rule(named: dict[str, Any], source: TensorMetadata, output: TensorMetadata) -> Spelling:
        dims = list(range(source.ndim))
        return aten.permute.default, (named["self"], order(named, dims) if source.ndim > 1 else dims), {}

    return rule


def _swapped(dims: list[int], a: int, b: int) -> list[int]:
    dims[a], dims[b] = dims[b], dims[a]
    return dims


def _moved(named: dict[str, Any], dims: list[int]) -> list[int]:
    # Each dimension's length is made its number, so that the moved shape is the order.
    return list(torch.empty(dims, device="meta").movedim(named["source"], named["destination"]).shape)


def _pieces(named: dict[str, Any], source: TensorMetadata, outputs: list[TensorMetadata]) -> list[Spelling]:
    dim, start = named["dim"] % source.ndim, 0
    pieces: list[Spelling] = []
    for output in outputs:
        pieces.append((aten.slice.Tensor, (named["self"], dim, start, start + output.shape[dim]), {}))
        start += output.shape[dim]
    return pieces


def _unbind(named: dict[str, Any], source: TensorMetadata, outputs: list[TensorMetadata]) -> list[Spelling]:
    return [(aten.select.int, (named["self"], named["dim"], at), {}) for at in range(len(outputs))]


def _narrow(named: dict[str, Any], source: TensorMetadata, output: TensorMetadata) -> Spelling:
    start = named["start"] + (source.shape[named["dim"]] if named["start"] < 0 else 0)
    return aten.slice.Tensor, (named["self"], named["dim"], start, start + named["length"]), {}


def _cast(named: dict[str, Any], source: TensorMetadata, output: TensorMetadata) -> Spelling:
    options: dict[str, Any] = {"dtype": output.dtype}
    if output.device != source.device:
        options.update(device=output.device)
    if named.get("memory_format") not in (None, torch.preserve_format):
        options.update(memory_format=named["memory_format"])
    return aten._to_copy.default, (named["self"],), options


def _filled(value: Callable[[dict[str, Any]], Any]) -> Rule:
    def rule(named: dict[str, Any], source: TensorMetadata, output: TensorMetadata) -> Spelling | None:
        if not is_contiguous(output) or named.get("pin_memory"):
            return None
        options = {"dtype": output.dtype, "device": output.device}
        if (fill := value(named)) is None:
            return aten.empty.memory_format, (list(output.shape),), options
        return aten.full.default, (list(output.shape), fill), options

    return rule


def _table(*groups: tuple[str, Rule]) -> dict[Any, Rule]:
    return {op: rule for names, rule in groups for op in operators(names)}


CANONICAL = _table(
    (
        "view.default _unsafe_view.default reshape.default view_as.default reshape_as.default alias.default "
        "flatten.using_ints unflatten.int unsqueeze.default squeeze.default squeeze.dim squeeze.dims",
        _reshape,
    ),
    ("expand.default expand_as.default broadcast_to.default", _expand),
    ("permute.default", _permute(lambda named, dims: [dims[at] for at in named["dims"]])),
    ("transpose.int swapdims.default", _permute(lambda n, dims: _swapped(dims, n["dim0"], n["dim1"]))),
    ("swapaxes.default", _permute(lambda named, dims: _swapped(dims, named["axis0"], named["axis1"]))),
    ("mT.default", _permute(lambda named, dims: _swapped(dims, -1, -2))),
    ("t.default numpy_T.default", _permute(lambda named, dims: dims[::-1])),
    ("movedim.int movedim.intlist moveaxis.int moveaxis.intlist", _permute(_moved)),
    ("split.Tensor split.sizes split_with_sizes.default chunk.default tensor_split.sections", _pieces),
    ("unbind.int", _unbind),
    ("narrow.default", _narrow),
    ("to.dtype to.device to.dtype_layout to.other type_as.default _to_copy.default", _cast),
    ("zeros.default new_zeros.default zeros_like.default", _filled(lambda named: 0)),
    ("ones.default new_ones.default ones_like.default", _filled(lambda named: 1)),
    ("full.default new_full.default full_like.default", _filled(lambda named: named["fill_value"])),
    ("new_empty.default empty_like.default", _filled(lambda named: None)),
)

# Autocast changes nothing inside these, and they are worth keeping whole.
WHOLE_UNDER_AUTOCAST = {
    *CANONICAL,
    *operators(
        "batch_norm.default contiguous.default dropout.default group_norm.default layer_norm.default "
        "log_softmax.int softmax.int"
    ),
}
