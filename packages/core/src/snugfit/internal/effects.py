"""What an operator does besides returning a result."""

from snugfit._graph.effects import (
    NO_GRADIENT,
    has_effect,
    is_differentiable,
    is_foreign,
    is_operator,
    is_random,
    prune,
    sibling,
    written_arguments,
)
