"""From a recipe and the layouts of its inputs to what a kernel stores.

Each result is asked for its element at an index, asks its operands in turn, and so on down to the loads.
Nothing is assumed about sizes: every layout is lowered anew, and those that give one source share a kernel.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import snugfit_autochunk._generate.ops  # noqa: F401
from snugfit.internal.layouts import HALF, dense_strides, has_strides, is_contiguous
from snugfit.internal.operators import named_arguments, substitute
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._generate.indices import (
    Coordinate,
    Index,
    Lookup,
    NotFusibleError,
    Range,
    address,
    unravelled,
)
from snugfit_autochunk._generate.lazy import Lazy, Mask, Reduced, Space
from snugfit_autochunk._generate.ops.products import WIDEST_TILE, WIDEST_UNLOOPED
from snugfit_autochunk._generate.ops.reductions import WIDEST_ROW
from snugfit_autochunk._generate.recipe import Inputs, KernelRecipe, RecipeStep, Reference
from snugfit_autochunk._generate.rules import RULES, RuleSite, Write
from snugfit_autochunk._generate.values import (
    TYPES,
    WIDE,
    Load,
    Position,
    Rounded,
    Value,
    cast_to,
    lookups,
    reached,
)


class Sink(NamedTuple):
    """Where values go. The kernel's tensors are the inputs, the outputs, and then the partial results."""

    tensor: int
    coordinate: Coordinate
    values: tuple[Value, ...]
    """One; and for an `argmax`, its position too."""
    ranges: tuple[Range, ...]
    """Those that it runs over."""
    reduced: Reduced | None = None
    adds: bool = False


@dataclass(frozen=True)
class Lowered:
    space: Space
    sinks: list[Sink]
    values: list[Value]
    tensors: list[Any]
    """The metadata of the inputs and outputs."""
    shared: dict[int, tuple[Reduced, int]]
    """For each output that is made of partial results, by its place among the tensors: how."""
    flat: Range | None
    """Unless it works along rows: all its elements."""


def lowered(recipe: KernelRecipe, inputs: Inputs) -> Lowered:
    """Raises `NotFusibleError`."""
    return _Lowering(recipe, inputs).run()


def _loaded(at: int, tensor: TensorMetadata) -> Lazy:
    if tensor.dtype not in TYPES or not tensor.numel:
        raise NotFusibleError

    def make(index: Index, mask: Mask) -> Value:
        return Load(tensor.dtype, [mask] if mask else [], at, _address(index, tensor))

    return Lazy(tensor.shape, tensor.dtype, make, tuple(range(tensor.ndim)))


def _address(index: Index, tensor: TensorMetadata) -> Coordinate:
    return address(index, [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride, strict=True)])


def _rounded(result: Lazy, dtype: torch.dtype | None) -> Lazy | None:
    if dtype is None:
        return None
    if dtype not in TYPES or not (dtype.is_floating_point or dtype == torch.bool or result.reduced):
        raise NotFusibleError
    if result.dtype != WIDE or dtype not in HALF:
        return replace(result.to(dtype), reduced=result.reduced)
    text = cast_to(dtype)
    return replace(
        result, dtype=dtype, make=lambda index, mask: Rounded(dtype, [result.at(index, mask)], text)
    )


class _Lowering:
    def __init__(self, recipe: KernelRecipe, inputs: Inputs) -> None:
        self._recipe, self._space, self._tensors = recipe, Space(), list[Any](inputs)
        self._known: list[Any] = [
            _loaded(at, each) if isinstance(each, TensorMetadata) else each for at, each in enumerate(inputs)
        ]
        self._device = next(each.device for each in inputs if isinstance(each, TensorMetadata))
        self._flat: Range | None = None

    def _find(self, reference: Reference) -> Any:
        found = self._known[reference.position]
        return found if reference.item is None else found[reference.item]

    def _apply(self, step: RecipeStep) -> Any:
        arguments = named_arguments(step.op, *substitute(step[1:3], Reference, self._find)).values()
        site = RuleSite(self._space, next(filter(None, step.dtypes), WIDE))
        result = RULES[step.op](site, *arguments)
        if isinstance(result, Write):
            return result
        if isinstance(result, Lazy):
            return _rounded(result, step.dtypes[0])
        return [_rounded(*each) for each in zip(result, step.dtypes, strict=True)]

    def run(self) -> Lowered:
        writes: list[tuple[int, Write]] = []
        for step in self._recipe.steps:
            self._known.append(result := self._apply(step))
            writes += [(step.args[0].position, result)] if isinstance(result, Write) else []
        results = {len(self._tensors) + at: self._find(x.source) for at, x in enumerate(self._recipe.outputs)}
        for output, result in zip(self._recipe.outputs, results.values(), strict=True):
            stride = dense_strides(result.shape, output.order)
            self._tensors.append(tensor := TensorMetadata(result.shape, stride, result.dtype, self._device))
            if output.into is not None and (
                result.reduced or not _is_alike(self._tensors[output.into], tensor)
            ):
                raise NotFusibleError
        shared = self._choose_space(results, [write.source for _, write in writes])
        sinks = [self._write(at, write) for at, write in writes]
        sinks += [self._write(at, Write(x, x)) for at, x in results.items() if at not in shared]
        reductions = dict.fromkeys(reduced for reduced, _ in shared.values())
        sinks += [self._partial(len(self._tensors) + at, each) for at, each in enumerate(reductions)]
        if not all(is_contiguous(self._tensors[at]) for at in shared):
            raise NotFusibleError
        values = reached(value for sink in sinks for value in (*sink.values, *lookups(sink.coordinate)))
        return Lowered(self._space, sinks, values, self._tensors, shared, self._flat)

    def _choose_space(self, results: dict[int, Lazy], written: list[Lazy]) -> dict[int, tuple[Reduced, int]]:
        """It works along rows if anything needs that. A reduction that ends the kernel does not."""
        sources = [*written, *(x.reduced[0].source if x.reduced else x for x in results.values())]
        if not sources:
            raise NotFusibleError
        rows = max(each.rows for each in sources)
        if rows:
            self._space.rows = Range(rows)
        else:
            self._flat = Range(sources[0].numel)
        if (rows or sources[0].numel) < 2:
            raise NotFusibleError
        return {at: x.reduced for at, x in results.items() if x.reduced and not (rows and x.rows)}

    def _index(self, source: Lazy) -> tuple[Index, tuple[Range, ...]]:
        ranges = self._ranges(source)
        flat = address([*map(Coordinate.of, ranges)], dense_strides([each.size for each in ranges]))
        found = unravelled(flat, [source.shape[dim] for dim in source.order])
        return tuple(found[source.order.index(dim)] for dim in range(len(found))), ranges

    def _ranges(self, source: Lazy) -> tuple[Range, ...]:
        space = self._space
        if space.rows is None:
            assert self._flat is not None
            if source.numel != self._flat.size:
                raise NotFusibleError
            return (self._flat,)
        width, rest = divmod(source.numel, space.rows.size)
        if rest or (width > WIDEST_ROW and not space.has_products):
            raise NotFusibleError
        if width == 1:
            return (space.rows,)
        widest = WIDEST_TILE if source.is_whole else WIDEST_UNLOOPED
        return space.rows, space.in_blocks(width) if space.has_products and width > widest else space.whole(
            width
        )

    def _write(self, at: int, write: Write) -> Sink:
        index, ranges = self._index(write.source)
        value, dim = write.source.at(index), write.dim
        if write.places is not None:
            place = Lookup(write.target.shape[dim], write.places.at(index[dim : dim + 1]))
            index = (*index[:dim], Coordinate.of(place), *index[dim + 1 :])
        return Sink(at, _address(index, self._tensors[at]), (value,), ranges, adds=write.places is not None)

    def _partial(self, at: int, reduced: Reduced) -> Sink:
        index, ranges = self._index(source := reduced.source)
        kept = [dim for dim in range(len(index)) if dim not in reduced.dims]
        coordinate = address([index[dim] for dim in kept], dense_strides([source.shape[dim] for dim in kept]))
        values: tuple[Value, ...] = (source.at(index).to(WIDE),)
        if reduced.kind.startswith("arg"):
            values += (Position(torch.int32, (), index[reduced.dims[0]]),)
        return Sink(at, coordinate, values, ranges, reduced)


def _is_alike(given: Any, wanted: TensorMetadata) -> bool:
    return (given.shape, given.dtype) == (wanted.shape, wanted.dtype) and has_strides(given, wanted.stride)
