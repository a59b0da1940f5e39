"""The types that cross the `snugfit_meter` and `snugfit_watch_command` hooks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What a meter measured between `start` and `stop`. None is unknown, and `notes` says why."""

    peak_bytes: int
    """The peak of live bytes that the block allocated on the device, without `workspace_bytes`."""
    workspace_bytes: int = 0
    """One-time library workspace that the block caused and that stays allocated."""
    reserved_bytes: int | None = None
    """The peak of what the process's caching allocator held from the driver."""
    nvml_bytes: int | None = None
    """The highest sample of what NVML reports for this process on the device."""
    resident_bytes: int | None = None
    """The highest sample of this process's resident host memory, where the device is the CPU."""
    notes: tuple[str, ...] = ()


class Meter(Protocol):
    """Measures one block on one device. It is started once, then stopped once. Meters may overlap."""

    def start(self) -> None: ...

    def stop(self) -> Reading: ...


class Level(NamedTuple):
    """A device's bytes when a window opened, and the most since."""

    start_bytes: int
    peak_bytes: int
    is_exact: bool = True
    """If not, `peak_bytes` is only an upper bound."""


class CountedWindow(Protocol):
    """A stretch of time that is being counted anyway. It changes no counter, and needs no closing."""

    def read(self, receive: Callable[[Level], None]) -> None:
        """Gives `receive` the level up to now: at once or later, or never if it is not known."""


@runtime_checkable
class WindowedMeter(Protocol):
    """A meter that can also tell the peak of any stretch of its block."""

    def window(self) -> CountedWindow | None:
        """From now on. None if it does not see what this thread allocates."""

    def catch_up(self) -> None:
        """Answers the reads that are waiting, if it can."""


RUNNING: dict[WindowedMeter, object] = {}
"""Those of the open watches, outermost first, with their devices."""


@dataclass(frozen=True, kw_only=True)
class CommandReading:
    """The peaks so far of a command and all that it started. None is unknown, and `notes` says why."""

    host_bytes: int | None
    """Resident memory, with a page that several of the processes share counted once."""
    card_bytes: Mapping[str, int | None]
    """By the card's name. Empty only where the machine has no GPU."""
    whole_cards: frozenset[str] = frozenset()
    """The cards whose figure is the growth of all their used memory, as the command's share is not known."""
    returncode: int | None = None
    """As `subprocess` gives it; None until the command has ended."""
    notes: tuple[str, ...] = ()
