"""Operators that read, write or make a diagonal. In a block of rows or columns it has another offset."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit.internal.operators import Emit
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_meta_prop._tables.axes import other_dims, rule, summed
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative

aten = torch.ops.aten


class _Diagonal:
    """Where a call's diagonal lies in `matrices`. As a vector, it is the last dimension."""

    def __init__(self, call: OpCall, matrices: TensorMetadata, length: int) -> None:
        named, self._shape, self._length = call.named(), matrices.shape, length
        self._offset = named.get("offset", named.get("diagonal", 0))
        self.dims = [named.get(name, at) % matrices.ndim for at, name in enumerate(("dim1", "dim2"))]
        self.batch = list(enumerate(other_dims(self.dims, matrices.ndim)))

    def crossed(self) -> Iterator[int]:
        """The rows, if the diagonal has an element in each; and likewise the columns."""
        for dim, sign in zip(self.dims, (1, -1), strict=True):
            if self._offset * sign >= 0 and self._shape[dim] == self._length:
                yield dim

    def within(self, dim: int, part: Part) -> tuple[Any, ...]:
        """Its offset and dimensions in a piece along `dim`."""
        sign = 1 if dim == self.dims[0] else -1 if dim == self.dims[1] else 0
        return part.start * sign + self._offset if sign else self._offset, *self.dims

    def places(self) -> Iterator[tuple[int, int, bool]]:
        """For each axis: its dimension in the vector and in the matrices, and whether it is positional."""
        yield from ((at, dim, False) for at, dim in self.batch)
        yield from ((len(self.batch), dim, True) for dim in self.crossed())


@rule("diagonal.default linalg_diagonal.default")
def _read_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    diagonal = _Diagonal(call, call.inputs[0], output.shape[-1])

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        view = emit(aten.diagonal.default, next(iter(named.values())), *diagonal.within(dim, part))
        return emit(aten.clone.default, view) if call.op is aten.diag.default else view

    for at, dim, positional in diagonal.places():
        yield Axis(output.shape[at], [Along(dim)], Along(at), partial(apply, dim), positional=positional)


@rule("diag_embed.default diagonal_backward.default")
def _among_zeros_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    diagonal = _Diagonal(call, output, call.inputs[0].shape[-1])

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        sizes = [*output.shape[:dim], part.stop - part.start, *output.shape[dim + 1 :]]
        vector = next(iter(named.values()))
        return emit(aten.diagonal_backward.default, vector, sizes, *diagonal.within(dim, part))

    for at, dim, positional in diagonal.places():
        yield Axis(output.shape[dim], [Along(at)], Along(dim), partial(apply, dim), positional=positional)


@rule("diag.default")
def _diag_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return (_among_zeros_axes if output.ndim == 2 else _read_axes)(call, output)


@rule("diagonal_scatter.default")
def _written_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    diagonal = _Diagonal(call, output, call.inputs[1].shape[-1])

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """Given the piece itself, the kernel would copy all of the storage that it lies in."""
        piece = emit(aten.clone.default, named["self"])
        emit(
            aten.copy_.default, emit(aten.diagonal.default, piece, *diagonal.within(dim, part)), named["src"]
        )
        return piece

    for at, dim, positional in diagonal.places():
        inputs = [Along(dim), Along(at)]
        yield Axis(output.shape[dim], inputs, Along(dim), partial(apply, dim), positional=positional)


@rule("trace.default")
def _trace_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    diagonal = _Diagonal(call, source := call.inputs[0], min(source.shape))

    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return emit(aten.sum.default, emit(aten.diagonal.default, named["self"], *diagonal.within(dim, part)))

    for dim in diagonal.crossed() if source.dtype.is_floating_point else ():
        yield replace(summed(call, source.shape[dim], [Along(dim)], partial(apply, dim)), positional=True)


@derivative("trace.default")
def _trace_derivative(site: Site) -> Linearised | None:
    """Autograd's own formula fills a flattened matrix."""
    emit, shape = site.emit, list(site.call.inputs[0].shape)

    def pull_back(cotangents: Gradients) -> Gradients:
        spread = emit(aten.expand.default, cotangents[0], [min(shape)])
        return [emit(aten.diagonal_backward.default, spread, shape, 0, 0, 1)]

    return None if site.form is Form.EAGER else Linearised(site.forward(), pull_back)


@rule("eye.default eye.m")
def _identity_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def apply(dim: int, emit: Emit, named: dict[str, Any], part: Part) -> Any:
        sizes = [part.stop - part.start if at == dim else size for at, size in enumerate(output.shape)]
        piece = emit(aten.full.default, sizes, 0, dtype=output.dtype, device=output.device)
        emit(aten.fill_.Scalar, emit(aten.diagonal.default, piece, part.start * (1 - 2 * dim)), 1)
        return piece

    for dim, size in enumerate(output.shape):
        yield Axis(size, [], Along(dim), partial(apply, dim), positional=True)
