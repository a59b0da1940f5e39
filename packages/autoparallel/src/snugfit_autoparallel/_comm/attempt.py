"""Work that ranks do together, and can do without."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

from snugfit import BudgetError
from snugfit.internal.calls import Sealed
from snugfit.internal.ranks import Team

T = TypeVar("T")


class Failure(NamedTuple):
    reason: str
    is_refusal: bool


class _GivenUp(Exception):
    """Another rank has failed."""


class Attempt(Sealed):
    """Implements `Team`. An error on one rank ends the `with` block on all, which get the same `failure`."""

    def __init__(self, team: Team) -> None:
        self._team, self.is_first, self._is_asking = team, team.is_first, False
        self.failure: Failure | None = None

    def collect(self, value: T) -> list[T]:
        values = self._told(value)
        if self.failure is not None:
            raise _GivenUp
        return values

    def _told(self, value: Any) -> list[Any]:
        self._is_asking = True
        values = self._team.collect(value)
        self._is_asking = False
        self.failure = next((each for each in values if isinstance(each, Failure)), None)
        return values

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        """An error in the asking itself passes, as when a rank has died."""
        if self._is_asking or not isinstance(error, Exception | None):
            return False
        if self.failure is None:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._told(error and Failure(reason, isinstance(error, BudgetError)))
        return True
