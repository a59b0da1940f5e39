"""How a loop's pieces follow the sizes of a call."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from snugfit.internal.sizes import Symbols, Values, always_divides, in_numbers, sizes_in, with_values
from snugfit_autochunk._search.region import Region

# Kernels are fastest on multiples of a tile, so a piece stays the multiple that it was, up to this.
_ALIGNMENT = 64
# A tensor this many times smaller than a loop's largest does not keep its pieces from growing.
_MINOR, _LOOSE_SHARE = 16, 0.9


@dataclass(frozen=True)
class PieceSize:
    """A piece has more units where each is smaller, so that none of its tensors grows."""

    name: str
    """That of the symbol."""
    extent: int
    elements: tuple[int, ...]
    """Of each whole tensor that the loop takes or makes in pieces."""
    least: int
    is_loose: bool
    """A small tensor that does not shrink with the others is left out, so the loop must be priced again."""

    def at(self, values: Values, known: Values) -> int:
        """`known` has the value of this symbol too."""
        (extent, now), (before, then) = self._evaluated(values), self._evaluated(known)
        units = min(known[self.name] * a * extent // (b * before) for a, b in zip(then, now, strict=True))
        if self.is_loose and units > known[self.name]:
            units = max(int(units * _LOOSE_SHARE), known[self.name])
        step = math.gcd(known[self.name], _ALIGNMENT)
        return max(min(units // step * step or units, max(extent, known[self.name])), self.least)

    def _evaluated(self, values: Values) -> tuple[int, tuple[int, ...]]:
        with with_values(values):
            return in_numbers((self.extent, self.elements))


def is_piece_size(name: str) -> bool:
    return re.fullmatch(r"piece\d+", name) is not None


def piece_size(
    symbols: Symbols, region: Region, chunk: int, streamed: Iterable[int]
) -> tuple[int, PieceSize | None]:
    """A symbol whose value is `chunk`, and its rule; or `chunk` itself, where a unit's size never changes."""
    schedule, elements = region.schedule, dict[int, None]()
    for at, looped in region.looped.items():
        trails = zip(schedule.steps[at].operands, looped.flow.trails, strict=True)
        made = (schedule.nodes[value] for value in schedule.makes[at] if looped.flow.passage.output)
        for node in (*(operand.node for operand, trail in trails if trail), *made):
            elements[schedule.program.value(node).numel] = None
    largest = max(in_numbers(list(elements)), default=0)
    major = [each for each in elements if in_numbers(each) * _MINOR >= largest]
    # Their buffers of one piece lie outside the loop, where nothing would price them again.
    buffered = (*streamed, *(value for value, host in region.hosts().items() if host.lags))
    major = list(
        dict.fromkeys([*major, *(schedule.program.value(schedule.nodes[v]).numel for v in buffered)])
    )
    if not any(sizes_in(each // region.extent) for each in major):
        return chunk, None
    growths = [math.prod(symbols.factors_of(each)[1]) for each in major]
    is_loose = not all(any(always_divides(growth, each) for growth in growths) for each in elements)
    rule = region.extent, tuple(major), max(region.widest_halo, 1), is_loose
    key = PieceSize, chunk, repr(rule)
    if key not in symbols.memo:  # Repeated layers share one.
        name = f"piece{sum(map(is_piece_size, symbols.named)) + 1}"
        symbols.memo[key] = symbols.new(name, chunk, least=1), PieceSize(name, *rule)
    return symbols.memo[key]  # type: ignore[no-any-return]
