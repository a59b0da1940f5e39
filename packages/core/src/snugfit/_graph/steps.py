"""The points at which a joint graph, of a forward and a backward pass, talks to its caller."""

from contextvars import ContextVar
from typing import Any

Absence = tuple[object, int]
"""A node's target, and the number of one of its results."""
ABSENCES: ContextVar[set[Absence]] = ContextVar("absences")
"""While a joint graph runs: the gradients that a custom backward gave as None, and that zeros stand for."""


def give_results(*results: Any) -> Any:
    """In a joint graph: hands the forward's results to the caller, and takes their cotangents."""
    raise NotImplementedError("a joint graph runs as generated code")


def give_gradient(target: int, gradient: Any) -> None:
    """In a joint graph: hands over the gradient of input `target`, or of the call's output `~target`."""
    raise NotImplementedError("a joint graph runs as generated code")
