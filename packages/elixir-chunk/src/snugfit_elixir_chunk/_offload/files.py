"""Finds the frozen weights that can stay in the files they were loaded from, and maps them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from snugfit.internal.calls import file_ranges
from snugfit_elixir_chunk._layout import WeightSpec
from snugfit_elixir_chunk._runtime.disk import MappedFile, MappedRange, holds_exactly, values_in
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.stores import Weight


class SourceFiles:
    """Making one opens each file, and refuses one that has changed since it was checked against the model."""

    def __init__(self, lazy: Mapping[str, Callable[[], torch.Tensor]]) -> None:
        self._ranges = {name: ranges for name, make in lazy.items() if (ranges := file_ranges(make))}
        firsts = {(where.file, where.stamp): where for ranges in self._ranges.values() for where in ranges}
        self._files = {key: MappedFile(where) for key, where in firsts.items()}

    def marked(self, weights: Sequence[Weight], ranks: Ranks) -> list[WeightSpec]:
        """A collective. It gives their specs, of which those that all ranks can map are now of that kind."""
        names = set.intersection(*ranks.collect({each.spec.name for each in weights if self._can_map(each)}))
        for weight in (each for each in weights if each.spec.name in names):
            weight.spec = replace(weight.spec, kind=replace(weight.spec.kind, is_in_file=True))
        return [each.spec for each in weights]

    def map(self, weight: Weight) -> dict[int, MappedRange]:
        ranges, dtype = self._ranges[weight.spec.name], weight.spec.kind.dtype
        starts = accumulate((where.numel for where in ranges), initial=0)
        return {
            at: MappedRange(self._files[where.file, where.stamp], where, dtype)
            for at, where in zip(starts, ranges, strict=False)
        }

    def viewer(self, weight: Weight) -> Callable[[], torch.Tensor] | None:
        """Gives the weight's values with no copy, in a mapping that goes when they do."""
        ranges = self._ranges.get(weight.spec.name, ())
        if len(ranges) != 1 or not weight.numel or not holds_exactly(weight.given_dtype, ranges[0].dtype):
            return None
        file = self._files[ranges[0].file, ranges[0].stamp]
        return lambda: values_in(file.new_pages(), ranges[0]).view(weight.spec.shape)

    def _can_map(self, weight: Weight) -> bool:
        """It is rounded once as it is fetched, so the model's own dtype must not have rounded it before."""
        ranges, kind, given = self._ranges.get(weight.spec.name), weight.spec.kind, weight.given_dtype
        if not ranges or kind.has_gradient or not weight.numel:
            return False
        return given == kind.dtype or holds_exactly(given, ranges[0].dtype)
