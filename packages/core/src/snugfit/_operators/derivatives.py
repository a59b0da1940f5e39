"""The derivative of a custom operator, as operators that a plan can loop over and rematerialise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Derivative:
    """Its functions add operators to a graph with `emit(op, *args)`, and must add none that writes.

    `emit.value(node)` is a node's `TensorMetadata`, and `named` has the call's arguments by name.
    """

    backward: Callable[[Any, dict[str, Any], Any, Sequence[Any], Sequence[bool]], Sequence[Any]]
    """`backward(emit, named, saved, cotangents, wanted)` gives a gradient or None for each input tensor.
    A result that has no cotangent has None, and `wanted` says which inputs need a gradient."""
    forward: Callable[[Any, dict[str, Any]], tuple[Any, Any]] | None = None
    """`forward(emit, named)` gives the result and `saved`. By default it makes the call and saves that."""
    as_autograd: Derivative | None = None
    """One that saves and allocates just what the operator's own autograd does. It is priced, and never run.
    Without it, the plain model's backward pass is given an upper bound."""
