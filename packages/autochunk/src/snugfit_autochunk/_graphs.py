"""What this package's stages share about a graph's nodes."""

from typing import Any

from torch import fx

from snugfit.internal.graphs import NodeInfo, node_name
from snugfit.plugin import GraphFacts


def operator_of(node: fx.Node) -> Any:
    """fx types a target as a function or a name; an operator also has a schema and tags."""
    return node.target


def written_storages(facts: GraphFacts) -> set[fx.Node]:
    return {storage for node in facts.nodes.values() for storage in node.writes}


def label(origin: fx.Node, operation: str) -> str:
    return node_name(NodeInfo(origin).module, operation)


class PlanInfo(NodeInfo):
    is_pin: bool = False
    """An alias that no rewrite replaces, or moves anything across."""
    is_for_speed: bool = False
    """A copy into another layout, which no result needs."""
    decides: bool = False
    """It makes integers of computed floats."""
    rng_slot: int | None = None
    """For a random operator and its copies: where the RNG state of its first run is kept."""
    is_buffer: bool = False
    """The loop that is being built writes into it."""
    is_compiled: bool = False
    """It calls a run of operators that became a generated kernel, or went to Inductor."""
    is_generated: bool = False
    """It calls a generated kernel, whose results are tensors of their own."""
    pure_form: tuple[Any, bool] | None = None
    """If it overwrites a dead operand: its operator before that, and whether the operands changed places."""
    is_named: bool = False
    """An index that gets a variable in the generated code."""
