"""The language of axis rules: how an operator's work divides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from snugfit._operators.values import TensorMetadata

Emit = Callable[..., Any]
"""`emit(operator, *args, **kwargs)` runs an operator, or adds it to a graph, and returns its result."""


class Along(NamedTuple):
    """Where an axis lies in a tensor: dimension `dim`, seen as `(outer, axis, inner)`.

    After `(batch, time)` is flattened, batch has `inner=time` and time has `outer=batch`.
    """

    dim: int
    outer: int = 1
    inner: int = 1


class Part(NamedTuple):
    """The piece to compute. Its numbers may be symbols, which support only arithmetic."""

    start: Any
    stop: Any
    """The piece is `start:stop` of the axis, with any halo."""
    before: Any = 0
    after: Any = 0
    """For a reduction with a halo: the steps at each end that are halo, and must not be counted."""


@dataclass(frozen=True)
class Reduction:
    """How partial results combine. The axis's `apply` returns the partial result, a tuple."""

    state: Sequence[tuple[TensorMetadata, float]]
    """The running totals, each with the value that it starts from."""
    merge: Callable[[Emit, Sequence[Any], Sequence[Any]], object]
    """`merge(emit, state, partial)` updates the totals in place."""
    finish: Callable[[Emit, Sequence[Any]], Any]
    """`finish(emit, state)` gives the operator's result."""
    initial_input: int | None = None
    """The first total starts as a copy of this one of `OpCall.inputs`, as a scatter's does."""


@dataclass(frozen=True)
class Axis:
    """One axis of one call. It is independent, unless it has a `reduction` or a `halo`."""

    size: int
    inputs: Sequence[Along | None]
    """For each of `OpCall.inputs`: where the axis lies, or None for a tensor that every piece reads whole."""
    output: Along | None
    """Where it lies in the output (in each, if there are several); None if it is reduced."""
    apply: Callable[[Emit, dict[str, Any], Part], Any] | None = None
    """`apply(emit, arguments_by_name, part)` computes a piece. By default it is the same call on slices."""
    reduction: Reduction | None = None
    halo: tuple[int, int] | None = None
    """The steps of the axis before and after a piece that it also reads. Given these, the call is right
    on the piece itself; what it returns for the halo is thrown away. A reduction must leave it out itself."""
    positional: bool = False
    """`apply` depends on where the piece is, not only on its length, so a piece must be one range."""
