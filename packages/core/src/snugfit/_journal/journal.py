"""What all the calls of one fitted model did, and why it traced and planned."""

from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from snugfit._journal.entry import CallEntry, Way
from snugfit._journal.peaks import Peaks, Probe
from snugfit._picture import Placement
from snugfit._python.objects import Sealed

_MOST_CAUSES = 32
_OF_A_PLUGIN = "_snugfit_"
HOLDERS = WeakValueDictionary[int, Any]()
"""What plugins have returned from `fit`, by id. Such an object may have no fitted part yet."""


class ModelState(NamedTuple):
    """Where a model that has a whole device keeps its weights, gradients and optimizer state."""

    is_offloaded: bool
    why: str
    placements: Sequence[Placement]
    peak_bytes: int
    """Predicted, for all that is on the device."""
    is_current: bool = True
    """False once the model has given the device back."""


@dataclass
class Calls:
    """Those of one module, method or function, with gradients or without."""

    counts: Counter[Way] = field(default_factory=Counter)
    largest: dict[Way, CallEntry] = field(default_factory=dict)
    peaks: Peaks = field(default_factory=Peaks)


class Journal(Sealed):
    def __init__(self, is_of_device: bool = False) -> None:
        """`is_of_device` says that the budget is for all that the model keeps on its device."""
        self.is_of_device, self.calls = is_of_device, dict[tuple[str, bool], Calls]()
        self.traces, self.plans, self.events = Counter[str](), Counter[str](), Counter[str]()
        self.doubts: dict[Hashable, str] = {}
        """Why the budget is unverified, by cause."""
        self.warned: set[Hashable] = set()
        self.device: torch.device | None = None
        self.budget_bytes: int | None = None
        """The latest call's, or the whole device's."""
        self._in_step: Probe | None = None

    def note_trace(self, cause: str) -> None:
        _count(self.traces, cause)

    def note_plan(self, cause: str) -> None:
        _count(self.plans, cause)

    def note_call(self, name: str, entry: CallEntry, results: Sequence[torch.Tensor]) -> None:
        """`results` are those that a backward pass may start from."""
        if entry.way is None or (entry.way is Way.BY_MODULES and entry.device is None):
            return  # It called no module: it is housekeeping, such as saving.
        window, entry.window, self.device = entry.window, None, entry.device or self.device
        key = name, bool(results)
        calls = self.calls.get(key) or self.calls.setdefault(key, Calls())
        if entry.eager_bytes >= calls.largest.get(entry.way, entry).eager_bytes:
            calls.largest[entry.way] = entry
        calls.counts[entry.way] += 1
        if window is not None:
            probe = Probe(window, calls.peaks, self.budget_bytes, counts_all=self.is_of_device)
            probe.finish(results)
            self._in_step = probe if results else self._in_step

    def note_step(self, *_: object) -> None:
        """An optimizer's hook. A budget for the whole device covers its step too."""
        probe, self._in_step = self._in_step, None
        if probe is not None:
            probe.extend()


def note_holder(holder: object) -> None:
    with suppress(TypeError):  # It cannot be referred to weakly.
        HOLDERS[id(holder)] = holder


def name_of(function: Any) -> str:
    """A module's class, `Class.method()` or `function()`."""
    kind = type(function)
    if issubclass(kind, partial):
        return name_of(function.func)
    if kind is not MethodType and kind is not FunctionType:
        return str(kind.__name__)
    name = str(getattr(function, "__name__", "__call__"))
    if name.startswith(_OF_A_PLUGIN):
        return f"the {name.removeprefix(_OF_A_PLUGIN).replace('_', ' ')}"
    if kind is FunctionType:
        return "a lambda" if name == "<lambda>" else f"{name}()"
    return type(function.__self__).__name__ + f".{name}()" * (name not in ("forward", "__call__"))


def _count(causes: Counter[str], cause: str) -> None:
    causes[cause if cause in causes or len(causes) < _MOST_CAUSES else "other causes"] += 1
