"""When a kernel may write into memory that it also reads: only where each program reads its own elements.

The source puts such a store after all loads of the same elements, and behind a barrier.
"""

from typing import Any

from snugfit_autochunk._generate.indices import Coordinate, Lookup, NotFusibleError, size_of
from snugfit_autochunk._generate.lowering import Lowered, Sink
from snugfit_autochunk._generate.recipe import InputPlace, KernelRecipe
from snugfit_autochunk._generate.tiling import Tiling
from snugfit_autochunk._generate.values import Load


def overlapping(recipe: KernelRecipe, kernel: Lowered, tiling: Tiling) -> set[int]:
    """The tensors whose stores have to wait. Raises `NotFusibleError` where no order would do."""
    targets = [*range(len(recipe.places)), *(each.into for each in recipe.outputs)]
    found, storages = set[int](), set[int]()
    for sink in (each for each in kernel.sinks if not each.reduced):
        if (target := targets[sink.tensor]) is None:
            continue
        place = recipe.places[target]
        if place is None or place.storage in storages or not may_write(recipe, kernel, tiling, sink, place):
            raise NotFusibleError
        storages.add(place.storage)
        found |= {sink.tensor} if _loads(recipe, kernel, place) else set()
    return found


def may_write(recipe: KernelRecipe, kernel: Lowered, tiling: Tiling, sink: Sink, place: InputPlace) -> bool:
    own = _elements(sink.coordinate, tiling), place, kernel.tensors[sink.tensor].dtype
    loads = _loads(recipe, kernel, place)
    theirs = ((_elements(x.coordinate, tiling), recipe.places[x.tensor], x.dtype) for x in loads)
    return all(each == own and not sink.adds for each in theirs)


def _loads(recipe: KernelRecipe, kernel: Lowered, place: InputPlace) -> list[Load]:
    loads = (each for each in kernel.values if isinstance(each, Load))
    return [each for each in loads if getattr(recipe.places[each.tensor], "storage", None) == place.storage]


def _elements(coordinate: Coordinate, tiling: Tiling) -> Any:
    """Equal where a program visits the same ones, whether it has its columns whole or in blocks."""
    steps = coordinate.steps()
    if any(isinstance(leaf, Lookup) for leaf in steps):
        return coordinate
    lines = {tiling.lines[leaf] for leaf in steps}
    kinds = {line: (line.role in ("rows", "grid") and line, bool(line.beside), line.size) for line in lines}
    runs = {(kinds[line], tuple((size_of(run), step) for run, step in line.runs(steps))) for line in lines}
    return runs, coordinate.offset
