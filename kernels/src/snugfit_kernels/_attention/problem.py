"""A call's shapes, strides and dtypes: checked, broadcast, and reduced to the fewest batch axes."""

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from snugfit_kernels._common.sizes import FLOAT_DTYPES, Sizes

Layout = tuple[Sizes, Sizes, torch.dtype]  # shape, strides, dtype
Signature = tuple[Layout, Layout, Layout, tuple[Layout, ...], Layout | None]

MAX_RANK = 6
MAX_BIASES = 2


class Wanted(enum.IntEnum):
    """The gradients that one pass over the scores gives. A bias's number is its index."""

    FIRST_BIAS = 0
    SECOND_BIAS = 1
    QUERY = 2
    KEY_AND_VALUE = 3


class Matrices(NamedTuple):
    """A tensor seen as (*batch, rows, columns). An axis along which it repeats has size 1 and stride 0."""

    sizes: Sizes
    strides: Sizes
    dtype: torch.dtype

    def view(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided(self.sizes, self.strides)

    def is_row_major(self) -> bool:
        """Whether BLAS can read the matrices as they lie."""
        *outer, row, column = self.strides
        width = self.sizes[-1]
        return column == 1 and row >= width and all(stride == 0 or stride >= width for stride in outer)


@dataclass(frozen=True)
class AttentionProblem:
    """All that a route may depend on. `batch` has at least two axes, and only the padding has size 1."""

    batch: Sizes
    query_length: int
    key_length: int
    head_size: int
    value_size: int
    query: Matrices
    key: Matrices
    value: Matrices
    output: Matrices
    biases: tuple[Matrices, ...]
    keep: Matrices | None
    output_shape: Sizes
    output_strides: Sizes
    extras: tuple[Matrices, ...]
    """Other tensors that share the batch axes: statistics and gradients."""

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @functools.cached_property
    def score_dtype(self) -> torch.dtype:
        """The dtype that the twin's scores are promoted to."""
        return functools.reduce(torch.promote_types, (bias.dtype for bias in self.biases), self.dtype)

    @property
    def score_count(self) -> int:
        return math.prod(self.batch) * self.query_length * self.key_length

    def query_is_ordered_as_output(self) -> bool:
        """Whether a dense 4-D tensor, with its axes in memory as the query has them, is the output."""
        if len(self.batch) > 2 or not self.query.is_row_major():
            return False
        axes = zip(self.output.strides, self.query.strides, self.output.sizes, strict=True)
        strides = [0] + [stride for _, stride, size in sorted(axes) if size > 1]
        return strides == sorted(set(strides))

    def seen(self, given: "Arguments") -> "Arguments":
        """With its tensors as this problem has them: broadcast, and with their batch axes merged."""
        matrices = self.query.view(given.query), self.key.view(given.key), self.value.view(given.value)
        biases = [operand.view(bias) for operand, bias in zip(self.biases, given.biases, strict=True)]
        keep = None if given.keep is None or self.keep is None else self.keep.view(given.keep)
        return Arguments(*matrices, biases, keep, round_fill(given.fill, self.score_dtype), given.scale)

    def new_output(self, query: Tensor) -> Tensor:
        return query.new_empty_strided(self.output_shape, self.output_strides)


class Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    biases: list[Tensor]
    keep: Tensor | None
    fill: float
    scale: float


class Implementation(Protocol):
    """One way to solve one problem, with the memory that it takes beyond the output."""

    @property
    def workspace_bytes(self) -> int: ...

    def run(self, given: Arguments) -> Tensor: ...


def signature_of(
    query: Tensor, key: Tensor, value: Tensor, biases: Sequence[Tensor], keep: Tensor | None
) -> Signature:
    return (
        (query.shape, query.stride(), query.dtype),
        (key.shape, key.stride(), key.dtype),
        (value.shape, value.stride(), value.dtype),
        tuple([(bias.shape, bias.stride(), bias.dtype) for bias in biases]),
        None if keep is None else (keep.shape, keep.stride(), keep.dtype),
    )


def layout_of(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def dense_layout(shape: Sizes, dtype: torch.dtype) -> Layout:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype


def check_operands(signature: Signature) -> Sizes:
    """Return the output's shape, or say what is wrong. Sizes may be symbolic."""
    _check_dtypes(signature)
    (query, _, _), (key, _, _), (value, _, _), biases, keep = signature
    masks = [layout[0] for layout in (*biases, keep) if layout is not None]
    shapes = [query, key, value, *masks]

    def refuse(need: str) -> ValueError:
        found = f"query {tuple(query)}, key {tuple(key)}, value {tuple(value)}"
        found += "".join(f", mask or bias {tuple(mask)}" for mask in masks)
        return ValueError(f"attention needs {need}, got {found}.")

    rank = max(map(len, shapes))
    if min(len(query), len(key), len(value)) < 2 or rank > MAX_RANK:
        raise refuse(f"operands of rank 2 to {MAX_RANK}")
    if query[-1] != key[-1] or key[-2] != value[-2]:
        raise refuse("query (..., Lq, D), key (..., Lk, D) and value (..., Lk, Dv)")
    for mask in masks:
        if any(
            size != 1 and size != full for size, full in zip(mask[::-1], (key[-2], query[-2]), strict=False)
        ):
            raise refuse("biases and keep that broadcast to the scores (..., Lq, Lk)")
    batch = [1] * (rank - 2)
    for shape in shapes:
        for axis, size in enumerate(shape[:-2], rank - len(shape)):
            if batch[axis] == 1:
                batch[axis] = size
            elif size != 1 and size != batch[axis]:
                raise refuse("batch axes that broadcast")
    return (*batch, query[-2], value[-1])


def _check_dtypes(signature: Signature) -> None:
    (_, _, query), (_, _, key), (_, _, value), biases, keep = signature
    if not query == key == value or query not in FLOAT_DTYPES:
        raise TypeError(
            f"attention needs query, key and value of one floating dtype, got {query}, {key} and {value}."
        )
    if len(biases) > MAX_BIASES:
        raise ValueError(
            f"attention takes at most {MAX_BIASES} biases, got {len(biases)}. Add some up first."
        )
    for _, _, dtype in biases:
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"attention needs floating biases, got {dtype}. Pass a boolean mask as keep.")
    if keep is not None and keep[2] != torch.bool:
        raise TypeError(f"attention needs a boolean keep, got {keep[2]}. Pass an additive mask as a bias.")


def output_strides(shape: Sizes) -> Sizes:
    """Dense strides, with the heads inside the queries from rank 4 on."""
    order = list(range(len(shape)))
    if len(shape) >= 4:
        order[-3], order[-2] = order[-2], order[-3]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * cast(int, torch.sym_max(shape[axis], 1))
    return tuple(strides)


def describe(signature: Signature, extras: tuple[Layout, ...] = ()) -> AttentionProblem:
    shape = check_operands(signature)
    query, key, value, biases, keep = signature
    output = (shape, output_strides(shape), query[2])
    layouts = [query, key, value, output, *biases] + ([] if keep is None else [keep])
    strides = [_broadcast_strides(layout, len(shape)) for layout in layouts]
    extra_strides = [_broadcast_strides(layout, len(shape)) for layout in extras]
    batch, axes = _merge_batch_axes(shape[:-2], strides + extra_strides)
    lengths = shape[-2], key[0][-2]
    matrices = [tuple(layout[0][-2:]) for layout in layouts[:4]]

    def batched(matrix: Sizes, inner: Sizes, steps: list[int], dtype: torch.dtype) -> Matrices:
        outer = tuple([0 if axis is None else steps[axis] for axis in axes])
        sizes = tuple([size if step else 1 for size, step in zip(batch, outer, strict=True)])
        return Matrices(sizes + matrix, outer + inner, dtype)

    operands = []
    for index, (layout, steps) in enumerate(zip(layouts, strides, strict=True)):
        if index < len(matrices):
            # A stride is arbitrary on an axis of size 1; BLAS wants the one that a dense matrix has.
            rows, columns = matrices[index]
            inner = (columns if rows == 1 else steps[-2], 1 if columns == 1 else steps[-1])
        else:
            inner = (steps[-2], steps[-1])
            rows, columns = (size if step else 1 for size, step in zip(lengths, inner, strict=True))
        operands.append(batched((rows, columns), inner, steps, layout[2]))
    return AttentionProblem(
        batch=batch,
        query_length=lengths[0],
        key_length=lengths[1],
        head_size=query[0][-1],
        value_size=shape[-1],
        query=operands[0],
        key=operands[1],
        value=operands[2],
        output=operands[3],
        biases=tuple(operands[4 : 4 + len(biases)]),
        keep=None if keep is None else operands[-1],
        output_shape=shape,
        output_strides=output[1],
        extras=tuple(
            batched((1, 1, *layout[0])[-2:], tuple(steps[-2:]), steps, layout[2])
            for layout, steps in zip(extras, extra_strides, strict=True)
        ),
    )


def _broadcast_strides(layout: Layout, rank: int) -> list[int]:
    shape, strides, _ = layout
    return [0] * (rank - len(shape)) + [0 if size == 1 else s for size, s in zip(shape, strides, strict=True)]


def _merge_batch_axes(batch: Sizes, strides: list[list[int]]) -> tuple[Sizes, list[int | None]]:
    """The merged sizes, and for each the original axis whose stride it has (None for padding)."""
    sizes: list[int] = []
    axes: list[int] = []
    for axis, size in enumerate(batch):
        if size == 1:
            continue
        if axes and all(steps[axes[-1]] == steps[axis] * size for steps in strides):
            sizes[-1] *= size
            axes[-1] = axis
        else:
            sizes.append(size)
            axes.append(axis)
    padding = max(0, 2 - len(sizes))
    return (1,) * padding + tuple(sizes), [*[None] * padding, *axes]


@functools.lru_cache(maxsize=64)
def round_fill(fill: float, dtype: torch.dtype) -> float:
    """`fill` as scores of `dtype` hold it, so that it ties with a bias of the same nominal value."""
    return float(torch.tensor(fill, dtype=torch.float64, device="cpu").to(dtype))
