"""Corrects the search's estimates with the exact peaks of the loops that it selects."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from snugfit_autochunk._search.options import LoopOptions
from snugfit_autochunk._search.pieces import Vector
from snugfit_autochunk._search.select import Hop

# After this many failed checks, the estimates of a loop's neighbours are taken to be as wrong as its own.
_PATIENCE = 6
# Checking a nested loop takes a search of its own.
_MOST_NESTED = 24


class Checks:
    """Corrections can be undone, as they depend on the budget that they were made for. Exact peaks do not."""

    def __init__(self) -> None:
        self._exact: dict[tuple[LoopOptions, int], float] = {}
        self._failures = self._nested = 0
        self.keep()

    def keep(self) -> None:
        """Makes the corrections so far permanent."""
        self._before: dict[LoopOptions, tuple[Vector, NDArray[np.bool_]]] = {}
        self._counts_before = self._failures, self._nested

    def forget(self) -> None:
        for options, before in self._before.items():
            options.needs, options.checked = before
        self._failures, self._nested = self._counts_before
        self.keep()

    def correct(self, edge: Hop, limit: float, exact_need: Callable[[], float]) -> None:
        """Raises the need of the edge's option, if it was too low. The check fails if it exceeds `limit`."""
        options, choice = edge.options, edge.choice
        assert options is not None
        if options.checked[choice] or options.needs[choice] == math.inf:
            return
        if options not in self._before:
            self._before[options] = options.needs.copy(), options.checked.copy()
        self._nested += edge.nested
        if edge.nested and self._nested > _MOST_NESTED:
            options.needs[options.nested & ~options.checked] = math.inf
            return
        if (options, choice) not in self._exact:
            self._exact[options, choice] = exact_need()
        need = self._exact[options, choice]
        excess = max(need - options.needs[choice], 0)
        options.needs[choice] += excess
        options.checked[choice] = True
        self._failures += need > limit
        if excess and self._failures > _PATIENCE and not edge.nested:
            alike = (options.chunks >= edge.chunk) & np.array([use == edge.use for use in options.uses])
            # A piece that an operator refuses is too short, which says nothing of longer ones.
            if excess == math.inf:
                alike &= options.chunks == edge.chunk
            options.needs[alike & ~options.checked] += excess
