"""Finds the frozen weights that can stay in the files they were loaded from, and maps them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from snugfit.internal.calls import FileRange, file_range
from snugfit_elixir_chunk._layout import WeightSpec
from snugfit_elixir_chunk._runtime.disk import MappedFile, MappedWeight, holds_exactly
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.stores import Weight


class SourceFiles:
    """Making one opens each file, and refuses one that has changed since it was checked against the model."""

    def __init__(self, lazy: Mapping[str, Callable[[], torch.Tensor]]) -> None:
        self._ranges: dict[str, FileRange] = {
            name: where for name, make in lazy.items() if (where := file_range(make))
        }
        self._files: dict[tuple[Path, object], MappedFile] = {}
        for where in self._ranges.values():
            if (where.file, where.stamp) not in self._files:
                self._files[where.file, where.stamp] = MappedFile(where)

    def marked(self, weights: Sequence[Weight], ranks: Ranks) -> list[WeightSpec]:
        """A collective. It gives their specs, of which those that all ranks can map are now of that kind."""
        names = set.intersection(*ranks.collect({each.spec.name for each in weights if self._can_map(each)}))
        for weight in (each for each in weights if each.spec.name in names):
            weight.spec = replace(weight.spec, kind=replace(weight.spec.kind, is_in_file=True))
        return [each.spec for each in weights]

    def map(self, weight: Weight) -> MappedWeight:
        where = self._ranges[weight.spec.name]
        return MappedWeight(self._files[where.file, where.stamp], where, weight.numel, weight.spec.kind.dtype)

    def _can_map(self, weight: Weight) -> bool:
        """It is rounded once as it is fetched, so the model's own dtype must not have rounded it before."""
        where, kind, given = self._ranges.get(weight.spec.name), weight.spec.kind, weight.given_dtype
        if where is None or kind.has_gradient or not weight.numel:
            return False
        return given == kind.dtype or holds_exactly(given, where.dtype)
