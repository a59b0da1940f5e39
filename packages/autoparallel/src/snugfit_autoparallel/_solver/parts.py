"""What a cost graph is made of."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Holding:
    """Memory alive during the time steps `start <= t < stop`, shaped like its owner's `seconds`."""

    nbytes: Array
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Vertex:
    """Takes one of `len(seconds)` choices; infinite seconds forbid one.

    Vertices of one `kind` are the same node of repeated blocks. A trivial vertex (a view, an
    element-wise operator, a small weight) may be left to follow its neighbours.
    """

    seconds: Array
    holdings: Sequence[Holding] = ()
    kind: Hashable = None
    is_trivial: bool = False


@dataclass(frozen=True, eq=False)
class Edge:
    """Costs `seconds[source's choice, target's choice]`; infinite seconds forbid a pair."""

    source: int
    target: int
    seconds: Array
    holdings: Sequence[Holding] = ()
