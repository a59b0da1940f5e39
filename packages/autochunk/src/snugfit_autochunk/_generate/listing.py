"""A kernel's statements and arguments, as they are collected. Equal expressions get one variable.

A statement's *stage* counts the loops over columns that must have ended before it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from snugfit_autochunk._generate.tiling import Line, Tiling

_INDENT = "    "


class Term(NamedTuple):
    text: str
    lines: frozenset[Line] = frozenset()
    """Those along which it changes."""
    stage: int = 0

    @property
    def loop(self) -> Line | None:
        return next((line.beside or line for line in self.lines if line.role == "loop"), None)


class Listing:
    def __init__(self, tiling: Tiling) -> None:
        self._tiling, self._counts = tiling, Counter[str]()
        self.before: list[str] = []
        """Of the loop over rows, if there is one."""
        self.after: list[str] = []
        self._blocks = defaultdict[tuple[int, Line | None], list[str]](list)
        self._last = defaultdict[Line | None, list[str]](list)
        self._variables: dict[Hashable, str] = {}
        self.numbers: dict[str, float] = {}
        self.general: list[str] = []
        """The numbers for which Triton need not compile a variant if they are 1, or a multiple of 16."""

    def fresh(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}_{self._counts[kind]}"

    def number(self, kind: str, key: Hashable, value: float, is_general: bool = False) -> str:
        if (kind, key) not in self._variables:
            name = self._variables[kind, key] = self.fresh(kind)
            self.numbers[name] = value
            self.general += [name] * is_general
        return self._variables[kind, key]

    def block(self, term: Term, stage: int) -> list[str]:
        """Where a term is computed. One that is in a loop is computed in that of `stage`, which reads it."""
        if term.loop is not None:
            return self._blocks[stage, term.loop]
        is_steady = self._tiling.trips is not None and self._tiling.rows not in term.lines
        return self.before if is_steady else self._blocks[term.stage, None]

    def variable(self, kind: str, term: Term, stage: int) -> Term:
        key = term.text, term.loop and stage
        if key not in self._variables:
            self._variables[key] = self.fresh(kind)
            self.block(term, stage).append(f"{self._variables[key]} = {term.text}")
        return term._replace(text=self._variables[key])

    def at_the_end(self, loop: Line | None, statement: str) -> None:
        """Once all threads have loaded what it overwrites."""
        self._last[loop] += ["tl.debug_barrier()"] * (not self._last[loop]) + [statement]

    def body(self, last_stage: int) -> Iterator[str]:
        inner = list(self._in_order(last_stage))
        yield from self.before
        if self._tiling.trips is None:
            yield from ("tile = part", *inner)
        else:
            trips = self.number("trips", None, self._tiling.trips, True)
            tiles = self.number("tiles", None, self._tiling.rows.blocks, True)
            yield f"for tile in range(part * {trips}, tl.minimum((part + 1) * {trips}, {tiles})):"
            yield from (_INDENT + each for each in inner)
        yield from self.after

    def _in_order(self, last_stage: int) -> Iterator[str]:
        for stage in range(last_stage + 1):
            yield from self._blocks[stage, None]
            for (its, loop), statements in self._blocks.items():
                if its == stage and loop is not None:
                    yield f"for start in range(0, {loop.size}, {loop.block}):"
                    last = self._last[loop] if stage == last_stage else []
                    yield from (_INDENT + each for each in (*statements, *last))
        yield from self._last[None]
