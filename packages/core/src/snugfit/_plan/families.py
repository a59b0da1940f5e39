"""Calls that differ only in their sizes. Once two have been seen, the sizes that differ become symbols."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from snugfit._call.call import Call
from snugfit._call.capture import Capture
from snugfit._call.varying import CallSizes, Varying, can_vary
from snugfit._plan.backoff import Backoff
from snugfit._plan.choice import Chooser
from snugfit._plan.range_choice import RangeChooser
from snugfit._plan.ranges import SizeRange
from snugfit._plan.traces import function_key
from snugfit._python.interrupts import interruptible
from snugfit._sizes.symbols import Symbols, Values, with_values
from snugfit._torch_private import unobserved

_MOST_FAMILIES, _MOST_RANGES, _MOST_SEEN = 8, 4, 16


class Member(NamedTuple):
    """A call, as one of a range."""

    choice: RangeChooser
    values: Values
    inputs: list[torch.Tensor]


@dataclass
class _Family:
    seen: deque[tuple[int, ...]] = field(default_factory=lambda: deque(maxlen=_MOST_SEEN))
    """The numbers of the calls that had to be traced."""
    ranges: list[RangeChooser] = field(default_factory=list)
    backoff: Backoff = field(default_factory=Backoff)
    notes: list[str] = field(default_factory=list)
    """Why the latest trace with symbols does not serve every size."""


class Families:
    """Not safe to change from two threads, or while another reads it."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._families = chooser, OrderedDict[Hashable, _Family]()

    def find(self, call: Call) -> Member | None:
        if not self._families:
            return None
        key, numbers = _key(call)
        family = self._families.get(key)
        for choice in family.ranges if family else ():
            if member := _member(choice, call, numbers):
                self._families[key].backoff.note_use(choice, numbers)
                self._families.move_to_end(key)
                return member
        return None

    def notes(self, call: Call) -> list[str]:
        return self._families.get(_key(call)[0], _Family()).notes

    def add(self, call: Call, capture: Capture) -> Member | None:
        """`capture` is of a call that is in no range so far."""
        key, numbers = _key(call)
        family = self._families[key] = self._families.pop(key, _Family())
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        earlier = list(family.seen)
        if numbers in earlier:
            return None
        family.seen.append(numbers)
        is_possible = hasattr(capture, "with_symbols") and capture.gap is None and can_vary(call)
        if not (earlier and is_possible and family.backoff.is_due()):
            return None
        sizes = _traced(call, capture, Varying.between(call, numbers, earlier), numbers)
        if isinstance(sizes, str):
            family.notes = [f"Each size is traced and planned apart: {sizes}."]
        else:
            pins = sizes.pins.items()
            family.notes = [
                f"Each value of {name} is traced and planned apart: it is pinned {at}." for name, at in pins
            ]
        if isinstance(sizes, str) or not sizes.free:
            family.backoff.note_made(None, numbers)
            return None
        choice = RangeChooser(sizes, self._chooser, list(filter(None, map(sizes.values_of, earlier))))
        family.backoff.note_made(choice, numbers)
        current = (each for each in family.ranges if each.sizes.capture.is_current())
        family.ranges = [choice, *current][:_MOST_RANGES]
        return _member(choice, call, numbers)


def _key(call: Call) -> tuple[Hashable, tuple[int, ...]]:
    family, numbers = CallSizes.of(call)
    return (function_key(call.function), family), numbers


def _member(choice: RangeChooser, call: Call, numbers: tuple[int, ...]) -> Member | None:
    if (values := choice.sizes.values_of(numbers)) is None:
        return None
    with with_values(values):
        inputs = choice.sizes.capture.bind(call)
    return None if inputs is None else Member(choice, values, inputs)


@interruptible
def _traced(call: Call, capture: Any, varying: Varying, numbers: tuple[int, ...]) -> SizeRange | str:
    symbols = Symbols()
    with unobserved(), symbols.followed():
        general = capture.with_symbols(call, varying.sizes(symbols, varying.values_of(numbers) or {}))
    return general if isinstance(general, str) else SizeRange(general, varying, symbols)
