"""A run of operators as plain data, which is equal for the same run in repeated layers."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit.internal.operators import freeze, substitute
from snugfit.plugin import TensorMetadata

Inputs = Sequence[TensorMetadata | float]


@dataclass(frozen=True)
class Reference:
    """An input, or past those the results of a step: `item` of them, if it has several."""

    position: int
    item: int | None = None


class RecipeStep(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtypes: tuple[torch.dtype | None, ...]
    """Of its results. None for one that it is told to leave out."""


class Output(NamedTuple):
    source: Reference
    order: tuple[int, ...]
    """Its dimensions in memory, from the outermost. It has no gaps."""
    into: int | None = None
    """An input of the same layout that it is written over. It is then not returned."""


class InputPlace(NamedTuple):
    """Of an input. Those with an equal `storage` may overlap, and those with an equal `start` begin alike."""

    storage: int
    start: int


@dataclass(frozen=True, eq=False)
class KernelRecipe:
    places: tuple[InputPlace | None, ...]
    """For each input. A number has none."""
    steps: tuple[RecipeStep, ...]
    outputs: tuple[Output, ...]

    @cached_property
    def key(self) -> Hashable:
        return self.places, freeze(self.steps), self.outputs

    @cached_property
    def name(self) -> str:
        computing = (step.op.overloadpacket.__name__.strip("_") for step in self.steps if not step.op.is_view)
        return "_".join(["fused", *list(dict.fromkeys(computing))[:5]])

    @property
    def written(self) -> list[int]:
        """The inputs that it writes into."""
        targets = (step.args[0].position for step in self.steps if step.op._schema.is_mutable)
        return sorted({*targets, *(each.into for each in self.outputs if each.into is not None)})

    def graph(self) -> fx.Graph:
        """The operators themselves. It returns every output, with the strides that torch gives it."""
        graph = fx.Graph()
        nodes = [graph.placeholder(f"input_{at}") for at in range(len(self.places))]
        items: dict[Reference, fx.Node] = {}

        def node_of(reference: Reference) -> fx.Node:
            if reference.item is not None and reference not in items:
                with graph.inserting_after(several := nodes[reference.position]):
                    items[reference] = graph.call_function(operator.getitem, (several, reference.item))
            return items.get(reference, nodes[reference.position])

        for step in self.steps:
            nodes.append(graph.call_function(step.op, *substitute(step[1:3], Reference, node_of)))
        graph.output(tuple(node_of(each.source) for each in self.outputs))
        return graph
