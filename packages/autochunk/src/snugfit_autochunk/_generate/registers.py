"""How many registers the tiles of a kernel take. What does not fit is spilled to memory, at great cost."""

import re
from collections.abc import Mapping
from itertools import accumulate

from snugfit_autochunk._generate.listing import Term
from snugfit_autochunk._generate.tiling import Tiling
from snugfit_autochunk._generate.values import WIDE, Formula, Value, cast_to

_REGISTER_BYTES, _WARP = 4, 32
_VARIABLE = re.compile(r"\b[a-z]+_\d+\b")


def most_registers(text: str, terms: list[tuple[Value, Term]], tiling: Tiling) -> float:
    """For each thread. A tile that a loop reads stays alive throughout that loop."""
    sizes, sources = dict[str, float](), dict[str, Value]()
    for value, term in terms:
        if tiling.rows in term.lines and len(term.lines) > 1:
            count = tiling.rows.block * next(x.block for x in term.lines if x is not tiling.rows)
            sizes[term.text] = count * value.dtype.itemsize / (_REGISTER_BYTES * _WARP * tiling.warps)
            sources[term.text] = value
    lives = _lives(text.splitlines()[1:], {x for x, value in sources.items() if _only_widens(value)})
    changes = [0.0] * len(text.splitlines())
    for name, (first, last) in lives.items():
        changes[first] += sizes.get(name, 0)
        changes[last] -= sizes.get(name, 0)
    return max(accumulate(changes))


def _only_widens(value: Value) -> bool:
    return isinstance(value, Formula) and value.text == cast_to(WIDE)


def _lives(lines: list[str], free: set[str]) -> Mapping[str, tuple[int, int]]:
    """A variable that is `free` stands for the one that it is made of."""
    lives, same, loop = dict[str, tuple[int, int]](), dict[str, str](), range(0)
    for at, line in enumerate(lines):
        if line.lstrip().startswith("for start"):
            inside = (end for end in range(at + 1, len(lines)) if not lines[end].startswith(" " * 8))
            loop = range(at, next(inside, len(lines)))
        names = [same.get(each, each) for each in _VARIABLE.findall(line)]
        if names and names[0] in free and names[0] not in lives:
            same[names[0]] = names[1]
            continue
        for name in names:
            first = lives.get(name, (at, at))[0]
            lives[name] = first, loop.stop if at in loop and first < loop.start else at
    return lives
