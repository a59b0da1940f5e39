"""What a call has used of its budget so far, and what else on the device can give way to it."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

from snugfit._errors import BudgetError
from snugfit._graph.fitted import FittedGraph
from snugfit._hardware.cuda_settings import CudaSettings
from snugfit._journal.entry import CallEntry
from snugfit._plan.traces import Analysed, Trace


class Crowded(BudgetError):
    """Nothing of the call stands, so it can start again once the model's state has made way."""

    def for_good(self, reason: str) -> BudgetError:
        """The refusal for the user, if the call cannot start again after all."""
        advice = "Use snugfit.offload in place of fit: its state can make way in the middle of a call."
        return BudgetError(f"{self} {reason} {advice}", minimum_bytes=self.minimum_bytes)


@dataclass
class Ledger:
    """A call with a gap runs in parts, and each has what the earlier ones leave."""

    held_bytes: int = 0
    """What earlier parts returned and is still alive."""
    saved_bytes: int = 0
    """What autograd holds for earlier parts that ran as they are."""
    is_part: bool = False
    can_take_back: bool = False
    """The parts that have run are taken back if a later one is refused."""
    high_water_bytes: int = 0
    """The most that any part has needed. Under "min" there is no gain in staying below that."""
    returned: weakref.WeakKeyDictionary[Any, int] = field(default_factory=weakref.WeakKeyDictionary)
    cuda: CudaSettings = field(default_factory=CudaSettings)
    entry: CallEntry = field(default_factory=CallEntry)

    def fits(self, peak: int, limit: int | None) -> bool:
        return peak <= (self.high_water_bytes - self.held_bytes if limit is None else limit)

    @property
    def used_bytes(self) -> int:
        return self.held_bytes + self.saved_bytes

    def is_whole(self, source: Analysed) -> bool:
        return isinstance(source, Trace) and not self.is_part and source.capture.gap is None

    def note(self, peak: int) -> None:
        self.high_water_bytes = max(self.high_water_bytes, self.held_bytes + peak)


class SharedDevice(Protocol):
    """A device whose other contents, such as offloaded weights, can make way for a call.

    For each graph it is asked to `offer`, then to `require` if that proved too little, and then to `commit`.
    """

    takes_calls_back: bool
    """If a part is refused, those before it are undone. `require` can raise `Crowded` only then."""

    def available_bytes(self, source: Analysed, ledger: Ledger, need: int | None) -> int:
        """What `source` may allocate now. `need` is given for a call that is like it, and was not traced."""

    def offer(self, source: Analysed, ledger: Ledger, wanted_bytes: int) -> None:
        """Frees as much of that as seems worth it."""

    def require(self, least_bytes: int) -> None:
        """Frees that much, or raises `BudgetError`."""

    def commit(self, source: Analysed, ledger: Ledger, fitted: FittedGraph | None) -> None:
        """It is about to run: through `fitted`, or as it is."""
