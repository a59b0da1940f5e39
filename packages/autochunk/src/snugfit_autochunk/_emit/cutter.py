"""Takes a loop's pieces out of tensors."""

import operator

import torch
from torch import fx

from snugfit.internal.layouts import dense_strides, memory_order
from snugfit.internal.sizes import largest, sizes_in
from snugfit.plugin import Along, TensorMetadata
from snugfit_autochunk._emit.builder import Writer
from snugfit_autochunk._emit.index import Index

aten = torch.ops.aten

Number = Index | int
Span = tuple[Number, Number]
"""A range of the loop's units."""


class Cutter:
    """Takes ranges of units out of tensors."""

    def __init__(self, writer: Writer, extent: int) -> None:
        self._writer, self._extent = writer, extent

    def elements(self, size: int, inner: int, span: Span) -> Span:
        """The last unit takes all that is left of `size`, be it more or less than `inner`."""
        apply, spare = self._writer.arithmetic.apply, size - self._extent * inner
        stop = span[1] * inner
        if sizes_in(spare) or spare > 0:
            stop += apply(operator.mul, apply(operator.floordiv, span[1], self._extent), spare)
        if sizes_in(spare) or spare < 0:
            stop = apply(min, stop, size)
        return span[0] * inner, stop

    def blocks(self, origin: fx.Node, tensor: fx.Node, place: Along) -> tuple[fx.Node, int]:
        """`tensor` with a dimension on which the units are one range, and that dimension."""
        if place.outer == 1:
            return tensor, place.dim
        split = self._writer.call(origin, aten.unflatten.int, tensor, place.dim, [place.outer, -1])
        return split, place.dim + 1

    def view(
        self,
        origin: fx.Node,
        tensor: fx.Node,
        whole: TensorMetadata,
        place: Along,
        span: Span,
        at: Number = 0,
    ) -> fx.Node:
        """Units `span` of a tensor that starts at unit `at`, still in blocks."""
        start, stop = self.elements(whole.shape[place.dim] // place.outer, place.inner, span)
        shift = at * place.inner
        blocks, dim = self.blocks(origin, tensor, place)
        return self._writer.call(origin, aten.slice.Tensor, blocks, dim, start - shift, stop - shift)

    def piece(
        self,
        origin: fx.Node,
        tensor: fx.Node,
        whole: TensorMetadata,
        place: Along,
        span: Span,
        at: Number = 0,
    ) -> fx.Node:
        return self.joined(origin, self.view(origin, tensor, whole, place, span, at), place)

    def joined(self, origin: fx.Node, blocks: fx.Node, place: Along) -> fx.Node:
        if place.outer == 1:
            return blocks
        return self._writer.call(origin, aten.flatten.using_ints, blocks, place.dim, place.dim + 1)


def piece_of(whole: TensorMetadata, place: Along, extent: int, chunk: int) -> TensorMetadata:
    size = whole.shape[place.dim] // place.outer
    length = place.outer * (chunk * place.inner + largest(size - extent * place.inner, 0))
    shape = (*whole.shape[: place.dim], length, *whole.shape[place.dim + 1 :])
    return whole._replace(shape=shape, stride=dense_strides(shape, memory_order(whole)))
