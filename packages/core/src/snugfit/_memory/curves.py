"""Curves of time against bytes. Each lever, such as chunking or placing state, offers one."""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Point(NamedTuple, Generic[T]):
    nbytes: int
    seconds: float
    choice: T


class Curve(Generic[T]):
    """Its points go from the fastest to the smallest. Each may take a search, so it waits to be read."""

    def __init__(self, points: Iterable[Point[T]]) -> None:
        self._points = iter(points)

    def __iter__(self) -> Iterator[Point[T]]:
        self._points, reader = tee(self._points)
        return reader

    def within(self, budget_bytes: float) -> Point[T] | None:
        return next((point for point in self if point.nbytes <= budget_bytes), None)


def combined(
    first: Curve[T],
    given: Callable[[Point[T]], Curve[U]],
    budget_bytes: int,
    least_gain_seconds: float = 0.0,
    best: Point[U] | None = None,
) -> Point[U] | None:
    """The fastest use of two levers within a budget, or else `best`.

    `given(point)` is the second lever's curve once the first is set to `point`, with the bytes and seconds
    of both. Those need not be sums, as one lever's transfers may hide under the other's work. A later point
    of `first` is no faster, so the search ends where even the second's fastest point would gain too little.
    """
    for point in first:
        curve = given(point)
        if (fastest := next(iter(curve), None)) is None:
            continue
        if best is not None and fastest.seconds + least_gain_seconds >= best.seconds:
            break
        found = curve.within(budget_bytes)
        if found is not None and (best is None or found.seconds < best.seconds):
            best = found
    return best
