"""Calls that differ only in their sizes. Once two have been seen, the sizes that differ become symbols."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

import torch

from snugfit._call.call import Call
from snugfit._call.capture import Capture
from snugfit._call.varying import CallSizes, Varying, can_vary
from snugfit._plan.backoff import Backoff
from snugfit._plan.ranges import SizeRange
from snugfit._plan.traces import function_key
from snugfit._python.interrupts import interruptible
from snugfit._sizes.conditions import Values, late_names
from snugfit._sizes.symbols import Symbols, with_values
from snugfit._torch_private import unobserved

_MOST_FAMILIES, _MOST_RANGES, _MOST_SEEN, _MOST_LUCK = 8, 4, 16, 8
_GUESSES = (
    "A length that depends on data is planned for at its largest. "
    "A call whose data take another path than the trace starts again, in parts."
)


class _Choice(Protocol):
    """Of how the calls of one range run."""

    sizes: SizeRange


C = TypeVar("C", bound=_Choice)


class Member(NamedTuple, Generic[C]):
    """A call, as one of a range."""

    choice: C
    values: Values
    inputs: list[torch.Tensor]


@dataclass
class _Family:
    seen: deque[tuple[int, ...]] = field(default_factory=lambda: deque(maxlen=_MOST_SEEN))
    """The numbers of the calls that had to be traced."""
    ranges: list[Any] = field(default_factory=list)
    backoff: Backoff = field(default_factory=lambda: Backoff(_MOST_RANGES))
    """A step may have four traces before any is used again: with padding or none, and gradients or none."""
    notes: list[str] = field(default_factory=list)
    """Why the latest trace with symbols does not serve every size."""
    answers: Sequence[Any] | None = None
    """What Python read from tensors when a call was last traced whole, or ran in parts."""
    exact: set[int] = field(default_factory=set)
    """The places of the answers that a symbol cannot stand for."""
    guessed: WeakKeyDictionary[Capture, str] = field(default_factory=WeakKeyDictionary)
    """For a capture with a gap: the answers with which its call was last traced whole."""
    has_tried: bool = False
    """To trace with symbols."""
    luck: Counter[_Choice] = field(default_factory=Counter)


class Families(Generic[C]):
    """Not safe to change from two threads, or while another reads it."""

    def __init__(
        self, choice_for: Callable[[SizeRange, Sequence[Values]], C], takes_meta: bool = False
    ) -> None:
        """`choice_for` is given each new range, and the values of the earlier calls that are in it. With
        `takes_meta`, a tensor on the meta device stands for one that has data."""
        self._takes_meta = takes_meta
        self._choice_for, self._families = choice_for, OrderedDict[Hashable, _Family]()

    def find(self, call: Call, may_guess: bool) -> Member[C] | None:
        if not self._families:
            return None
        key, numbers = _key(call)
        family = self._families.get(key) or _Family()
        for choice in family.ranges:
            is_guess = choice.sizes.has_late_symbols
            if (may_guess or not is_guess) and (member := _member(choice, call, numbers)):
                if not is_guess:
                    family.backoff.note_use(choice, numbers)
                self._families.move_to_end(key)
                return member
        return None

    def note_guess(self, call: Call, choice: C, was_right: bool) -> None:
        """A trace that is wrong more often than right makes way for one with later answers."""
        family = self._families.get(_key(call)[0]) or _Family()
        family.luck[choice] = min(family.luck[choice] + (1 if was_right else -1), _MOST_LUCK)
        if family.luck[choice] > 1:  # It has served a second call.
            family.backoff.note_use(choice, None)
        elif family.luck[choice] < -1:
            family.ranges = [each for each in family.ranges if each is not choice]

    def note_answers(self, call: Call, capture: Capture) -> None:
        if family := self._families.get(_key(call)[0]):
            family.answers = getattr(capture, "answers", None)

    def notes(self, call: Call) -> list[str]:
        return self._families.get(_key(call)[0], _Family()).notes

    def note_first(self, call: Call, capture: Capture) -> None:
        """For a call that was traced whole before it was made, and so does not come to `add`."""
        key, numbers = _key(call)
        self._families.setdefault(key, family := _Family(answers=getattr(capture, "answers", None)))
        family.seen.append(numbers)

    def add(self, call: Call, capture: Capture) -> Member[C] | None:
        """`capture` is of a call that is in no range so far."""
        key, numbers = _key(call)
        family = self._families[key] = self._families.pop(key, _Family())
        if len(self._families) > _MOST_FAMILIES:
            self._families.popitem(last=False)
        earlier = [each for each in family.seen if each != numbers]
        is_new = len(earlier) == len(family.seen)
        family.seen.extend([numbers] * is_new)
        if not hasattr(capture, "with_symbols"):  # It is a plugin's.
            return None
        answers = family.answers
        if not (
            _is_worth_symbols(family, capture, is_new and bool(earlier)) and can_vary(call, self._takes_meta)
        ):
            return None
        if not family.backoff.is_due():
            return None
        is_first, family.has_tried = not family.has_tried, True
        family.guessed[capture] = repr(answers)
        varying, exact = Varying.between(call, numbers, earlier), len(family.exact)
        sizes = _traced(call, capture, varying, numbers, answers, family.exact)
        # Past a gap the model's code runs for the first time, and a library may fill a cache as it does.
        if len(family.exact) > exact or (is_first and capture.gap and isinstance(sizes, str)):
            sizes = _traced(call, capture, varying, numbers, answers, family.exact)
        family.notes = _notes(sizes, capture)
        if isinstance(sizes, str) or not (sizes.free or sizes.has_late_symbols):
            family.backoff.note_made(None, numbers)
            return None
        family.answers = sizes.capture.answers if capture.gap else family.answers
        choice = self._choice_for(sizes, list(filter(None, map(sizes.values_of, earlier))))
        family.backoff.note_made(choice, numbers)
        current = (each for each in family.ranges if each.sizes.capture.is_current())
        family.ranges = [choice, *current][:_MOST_RANGES]
        family.luck = Counter({each: family.luck[each] for each in family.ranges})
        return _member(choice, call, numbers)


def _is_worth_symbols(family: _Family, capture: Any, has_new_sizes: bool) -> bool:
    if capture.gap is not None:
        return bool(capture.depends_on_data) and family.guessed.get(capture) != repr(family.answers)
    earlier, family.answers = family.answers, capture.answers
    return has_new_sizes or capture.reads_other_numbers(earlier, family.exact)


def _notes(sizes: SizeRange | str, capture: Capture) -> list[str]:
    if isinstance(sizes, str):
        return [] if capture.gap else [f"Each size is traced and planned apart: {sizes}."]
    pins = ((name, place) for name, place in sizes.pins.items() if not late_names(name))
    notes = [
        f"Each value of {name} is traced and planned apart: it is pinned {place}." for name, place in pins
    ]
    return notes + [_GUESSES] * bool(sizes.guesses)


def _key(call: Call) -> tuple[Hashable, tuple[int, ...]]:
    family, numbers = CallSizes.of(call)
    return (function_key(call.function), family), numbers


def _member(choice: C, call: Call, numbers: tuple[int, ...]) -> Member[C] | None:
    if (values := choice.sizes.values_of(numbers)) is None:
        return None
    with with_values(values):
        inputs = choice.sizes.capture.bind(call)
    return None if inputs is None else Member(choice, values, inputs)


@interruptible
def _traced(
    call: Call,
    capture: Any,
    varying: Varying,
    numbers: tuple[int, ...],
    answers: Sequence[Any] | None,
    exact: set[int],
) -> SizeRange | str:
    symbols = Symbols()
    with unobserved(), symbols.followed():
        general = capture.with_symbols(
            call, varying.sizes(symbols, varying.values_of(numbers) or {}), answers, exact
        )
    return general if isinstance(general, str) else SizeRange(general, varying, symbols)
