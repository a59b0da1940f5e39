"""What must be true of the symbols, and the values that they have in one call.

Most values are known before the call runs. A *late* one is not: it is how many elements a mask selects, or a
number that is read from a tensor. Conditions on those are guesses, which are checked as the graph runs.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Values = Mapping[str, int]
"""A number for each symbol, by its name."""
COUNT, READING = "count", "reading"
"""The names of late symbols are these, and a number."""
_LATE = re.compile(rf"\b(?:{COUNT}|{READING})\d+\b")


class WrongGuess(Exception):
    """The data took the call off the path that was traced."""


def late_names(source: str) -> frozenset[str]:
    return frozenset(_LATE.findall(source))


class Conditions(NamedTuple):
    early: str
    late: tuple[str, ...] = ()

    @classmethod
    def of(cls, sources: Iterable[str]) -> Conditions:
        sources = list(sources)
        early = " and ".join(f"({each})" for each in sources if not late_names(each))
        return cls(early or "True", tuple(filter(late_names, sources)))

    def hold_at(self, values: Values) -> bool:
        """The early ones. They are tested in the order that they arose in, so each is defined by then."""
        return bool(evaluated(self.early, values))


class CallValues(dict[str, Any]):
    """Those of one running call. Until a late one is known, it has its value in `planned`."""

    def __init__(self, planned: Values) -> None:
        super().__init__(planned)
        self.planned, self._known, self._guesses = planned, set[str](), dict[str, list[str]]()

    def require(self, guesses: Iterable[str]) -> bool:
        """Each is checked as soon as it can be. False if one is known to be wrong already."""
        guesses = list(guesses)
        if not all(map(self._may_hold, guesses)):
            return False
        for each in guesses:
            for name in _names(each):
                self._guesses.setdefault(name, []).append(each)
        return True

    def learn(self, name: str, value: Any) -> None:
        self[name] = value
        self._known.add(name)
        if not all(map(self._may_hold, self._guesses.get(name, ()))):
            raise WrongGuess(f"{name} is {value}")

    def _may_hold(self, guess: str) -> bool:
        return not _names(guess) <= self._known or bool(evaluated(guess, self))


_names = lru_cache(maxsize=1 << 12)(late_names)


def evaluated(source: str, values: Mapping[str, Any]) -> Any:
    code, functions = _compiled(source)
    return eval(code, functions, values)


@lru_cache(maxsize=1 << 12)
def _compiled(source: str) -> tuple[CodeType, dict[str, Any]]:
    from snugfit._sizes._torch_private import FUNCTIONS

    # Without a name, a trace would take it for the user's code, and search the heap for its function.
    return compile(source, "<sizes>", "eval"), {**FUNCTIONS, "__name__": __name__}
