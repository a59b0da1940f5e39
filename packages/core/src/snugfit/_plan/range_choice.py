"""Chooses how a call runs whose sizes are in a range: as it is, or through a plan that was made for others.

Analysis takes about a second and a plan several, so each is done at a corner some way above the call, and
then serves all the calls within that. A plan for a corner wastes time on a smaller call, chiefly by
rematerialising. A closer one is made once the waste adds up to what planning costs.
"""

import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from snugfit._call.call import Call
from snugfit._errors import BudgetError
from snugfit._graph.fitted import FittedGraph
from snugfit._graph.sized import Extent
from snugfit._plan.backoff import Backoff
from snugfit._plan.choice import Chooser
from snugfit._plan.ledger import Ledger
from snugfit._plan.ranges import Corner, SizeRange
from snugfit._python.interrupts import must_propagate
from snugfit._sizes.conditions import Values
from snugfit._sizes.symbols import with_values

_MOST_CORNERS, _MOST_COUNTED = 8, 256
_HEADROOM, _MOST_HEADROOM = 1.5, 32.0
# A call with more bytes than this share of a corner's will not fit its plan.
_LARGEST_SHARE = 1.05
# A step with less than this share of the largest that a plan has served gets another plan at once.
_SMALLEST_SHARE = 1 / 4
# With this much to spare, a workspace that a library chooses need not be priced for each call.
_AMPLE = 4
# Planning a Llama's step took 3 ms for each traced operator. Loops alone cost a few percent.
_PLANNING_SECONDS_PER_NODE, _LEAST_WASTE = 3e-3, 0.05
_BY_A_PLUGIN = "a plugin plans it"


class Served(NamedTuple):
    corner: Corner
    peak_bytes: int
    values: Values
    fitted: FittedGraph | None = None


class RangeChooser:
    def __init__(self, chooser: Chooser, sizes: SizeRange, earlier: Sequence[Values]) -> None:
        """`earlier` calls tell how large later ones may be."""
        self.sizes, self._chooser, self._earlier = sizes, chooser, earlier
        self.failure: str | None = None
        """Why the latest plan could not be made with symbols."""
        self._guessable: bool | None = None
        self._corners: list[Corner] = []
        self._lock, self._backoff, self._headroom = threading.RLock(), Backoff(), _HEADROOM
        self._wasted, self._refinements = Counter[object](), 0

    def choose(self, call: Call, values: Values, ledger: Ledger) -> Served | None:
        """None where the call needs a trace and a plan of its own."""
        with self._lock:
            extent = self.sizes.extent(values)
            if self.sizes.guesses and not self._can_guess(call, values):
                return None
            if served := None if self._chooser.always_plans else self._plainly(call, values, extent, ledger):
                return served
            return None if self.failure == _BY_A_PLUGIN else self._planned(call, values, extent, ledger)

    def whole(self, call: Call, values: Values) -> Corner | None:
        """The call as one graph, if it can run so."""
        with self._lock:
            return self.corner(call, values) if self._can_guess(call, values) else None

    def _can_guess(self, call: Call, values: Values) -> bool:
        """A wrong guess must be taken back, so the call may do nothing that lasts before its last one."""
        if self._guessable is None:
            self._guessable = False
            with suppress(RuntimeError, ValueError, IndexError):  # An operator refuses the largest count.
                corner = self.corner(call, values)
                self._guessable = not corner.has_hidden_effects and self.sizes.is_priced(corner)
        return self._guessable

    def corner(self, call: Call, values: Values) -> Corner:
        with self._lock:
            if (found := next((each for each in self._corners if each.values == values), None)) is None:
                found = self.sizes.corner(call, values)
                found.ceiling = min((each.ceiling for each in self._corners if each.ceiling), default=None)
                if len(self._corners) >= _MOST_CORNERS:
                    self._corners.remove(min(reversed(self._corners), key=lambda each: each.plan is not None))
            return self._used(found)

    def _used(self, corner: Corner) -> Corner:
        self._corners = [corner, *(each for each in self._corners if each is not corner)]
        return corner

    def _plainly(self, call: Call, values: Values, extent: Extent, ledger: Ledger) -> Served | None:
        def fits(corner: Corner, need: int) -> bool:
            return ledger.fits(need, self._chooser.limit(corner, ledger, need))

        if any(each.ceiling for each in self._corners):
            return None
        for corner in sorted(self._corners, key=lambda each: each.peak_bytes):
            if extent.is_within(corner.extent) and fits(corner, corner.peak_bytes):
                need = corner.peak_bytes
                if corner.values != values and not fits(corner, _AMPLE * need):
                    need += self.sizes.uneven_bytes(values, corner)
                if fits(corner, need):
                    return Served(self._used(corner), need, values)
        for corner in self._corners:
            if not fits(corner, int(corner.peak_bytes * min(extent.least_share_of(corner.extent), 1))):
                return None
        own = self.corner(call, values)
        if not fits(own, own.peak_bytes):
            return None
        factor = self._spare(own, ledger)
        for growth in (factor, factor**0.5) if factor > _LARGEST_SHARE else ():
            if fits(far := self.corner(call, self.sizes.grown(values, growth)), far.peak_bytes):
                break
        return Served(own, own.peak_bytes, values) if fits(own, own.peak_bytes) else None

    def _spare(self, corner: Corner, ledger: Ledger) -> float:
        """How many times as large it could be, and still fit as it is."""
        limit = self._chooser.limit(corner, ledger) or 0
        return min(limit / max(corner.peak_bytes, 1) / _LARGEST_SHARE, _MOST_HEADROOM)

    def _planned(self, call: Call, values: Values, extent: Extent, ledger: Ledger) -> Served | None:
        is_refining = False
        planned = (each for each in self._corners if each.plan is not None)
        for corner in sorted(planned, key=lambda each: sum(each.extent.nbytes)):
            share, waste = extent.share_of(corner.extent), _waste_share(corner)
            if share > _LARGEST_SHARE:
                continue
            if waste and corner.differentiable and share < _SMALLEST_SHARE * corner.largest_share:
                break
            own, all_calls = self._note_waste(corner, values, waste * share * max(1 - share, 0))
            if own and not self.sizes.has_late_symbols:
                return None
            if is_refining := all_calls:
                break
            if served := self._through(corner, values, ledger):
                self._backoff.note_use(corner, values)
                return served
        if not self._backoff.is_due():
            # With no symbols it would run in parts, which are planned for each size too and need more.
            is_whole = self.sizes.has_late_symbols and not self.failure
            return self._through(self.corner(call, values), values, ledger) if is_whole else None
        for top in self._tops(call, values, extent, ledger, is_refining):
            self.failure = None
            self._backoff.note_made(corner := self.corner(call, top), values)
            if (served := self._through(corner, values, ledger)) or self.failure:
                return served
            if corner.plan is None and top != values:
                self._headroom **= 0.5
        return None

    def _note_waste(self, corner: Corner, values: Values, share: float) -> tuple[bool, bool]:
        """Whether a plan would by now have paid off for these sizes alone, and for all the corner's calls."""
        assert corner.plan is not None
        if len(self._wasted) > _MOST_COUNTED:
            self._wasted = Counter(dict(self._wasted.most_common(_MOST_COUNTED // 2)))
        own, shared = tuple(values.values()), ("within", *corner.values.values())
        self._wasted.update(dict.fromkeys((own, shared), corner.plan[1].seconds * share))
        cost = len(corner.graph.nodes) * _PLANNING_SECONDS_PER_NODE
        # Each refinement is worth less than the last, so their number grows only with the logarithm of time.
        if is_due := self._wasted[shared] > cost * 2 ** (self._refinements + 1):
            self._refinements += 1
            del self._wasted[shared]
        return self._wasted[own] > cost, is_due

    def _tops(
        self, call: Call, values: Values, extent: Extent, ledger: Ledger, is_refining: bool
    ) -> Iterator[Values]:
        """Where to plan: well above the largest call so far, and failing that at this one."""
        around = [each for each in self._earlier if extent.is_within(self.sizes.extent(each))]
        near = [each for each in around if extent.share_of(self.sizes.extent(each)) >= _SMALLEST_SHARE]
        largest = max([values, *near], key=lambda each: sum(self.sizes.extent(each).nbytes))
        if is_refining:
            top = self.sizes.grown(values, _LARGEST_SHARE**2)
        elif self._chooser.budget.given == "min":
            top = largest
        else:
            spare = self._spare(self.corner(call, values), ledger) if self._chooser.always_plans else 0
            top = self.sizes.grown(largest, max(self._headroom, spare))
        yield from [top, values] if top != values else [values]

    def _through(self, corner: Corner, values: Values, ledger: Ledger) -> Served | None:
        found: list[Served] = []

        def for_this_call(fitted: FittedGraph | None, limit: int | None) -> FittedGraph | None:
            """Raises `BudgetError` if the corner's choice does not serve it."""
            if fitted is None:
                peak = corner.peak_bytes + self.sizes.uneven_bytes(values, corner) * (corner.values != values)
                if not (self.sizes.extent(values).is_within(corner.extent) and ledger.fits(peak, limit)):
                    raise BudgetError("")
                found.append(Served(corner, peak, values))
                return None
            if fitted.at_sizes is None:
                self.failure = _BY_A_PLUGIN
            if fitted.at_sizes is None or (bound := fitted.at_sizes.bound(values)) is None:
                raise BudgetError("")
            with with_values(values):
                peak = corner.with_overheads(max(bound[1], self.sizes.capture.guard_bytes_now()))
            if peak > max(limit or 0, corner.with_overheads(fitted.peak_bytes)):
                raise BudgetError("")
            found.append(Served(corner, peak, {**values, **bound[0]}, fitted))
            return replace(fitted, peak_bytes=bound[1])

        corner.largest_share = max(corner.largest_share, self.sizes.extent(values).share_of(corner.extent))
        handled = sys.exception()
        try:
            self._chooser.for_larger(self._used(corner), ledger, for_this_call)
        except BudgetError:
            return None
        except Exception as error:
            if must_propagate(error, handled):
                raise
            self.failure = f"planning with symbols failed with {type(error).__name__}: {error}".partition(
                "\n"
            )[0]
            return None
        return found[0]


def _waste_share(corner: Corner) -> float:
    """Of its plan's time: about what a plan with ample memory would save."""
    assert corner.plan is not None
    limit, fitted = corner.plan
    if limit is None or corner.peak_bytes <= limit:
        return 0.0
    return max(1 - corner.seconds / max(fitted.seconds, 1e-12), _LEAST_WASTE)
