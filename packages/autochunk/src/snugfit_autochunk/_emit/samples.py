"""Sizes at which to look at a plan that has symbols, and a builder that keeps those symbols."""

from itertools import islice
from typing import Any

from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.sizes import Values, followed
from snugfit_autochunk._emit.builder import Builder

# A symbol that must be a multiple of a larger number than this counts as a constant.
_FURTHEST = 257


def sample_values() -> list[Values]:
    """For a plan with symbols: their values, and others, between which all that can change does."""
    if (symbols := followed()) is None:
        return []
    conditions, found = symbols.conditions(), list[Values]([dict(symbols.values)])
    for name, value in symbols.values.items():
        others = (value + step for distance in range(2, _FURTHEST) for step in (-distance, distance))
        tried = ({**found[0], name: other} for other in others)
        found += islice(filter(conditions.hold_at, tried), 1)
    return found


class SymbolKeeper(Builder):
    """The program's facts are numbers."""

    def value_of(self, node: fx.Node) -> Any:
        return NodeInfo(node).tensor_meta
