"""A set of processes' memory on every card, as NVML reports it."""

import os
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pynvml

from snugfit_monitor._nvml import mig_instances

_DRIVER_FILE = Path("/dev/nvidiactl")
# Linux gives its first PID namespace this fixed inode.
_HOST_NAMESPACE = 0xEFFFFFFC
_WHOLE_CARD = (
    "NVML gives no figure for the command's own processes: it used no GPU, or their IDs are hidden, as in "
    "a container without --pid=host. The growth of a whole card counts other programs on it too."
)


@dataclass
class _Card:
    handle: object
    own_bytes: int = 0
    growth_bytes: int = 0
    lowest_used_bytes: int | None = None
    listing_failed: bool = False
    problem: str | None = None
    """Why its used memory could not be read, the last time."""


class Cards:
    """Keeps two peaks for each card: the processes' own, and the card's growth in case that is hidden."""

    def __init__(self) -> None:
        self._cards: dict[str, _Card] = {}
        self._problem: str | None = None
        self._ids_are_ours, self._is_host = False, _in_host_namespace()
        try:
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                self._add(index)
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
            self._problem = str(error) if _DRIVER_FILE.exists() else None
        except pynvml.NVMLError as error:
            self._problem = str(error)
        self.sample(set())

    @property
    def peaks(self) -> dict[str, int | None]:
        if self._problem is not None:
            return {"GPU": None}
        return {
            name: card.own_bytes if self._is_exact(card) else None if card.problem else card.growth_bytes
            for name, card in self._cards.items()
        }

    @property
    def whole(self) -> frozenset[str]:
        """The cards whose peak is their growth."""
        return frozenset(
            name for name, card in self._cards.items() if not (self._is_exact(card) or card.problem)
        )

    @property
    def notes(self) -> list[str]:
        if self._problem is not None:
            return [f"NVML cannot be read: {self._problem}."]
        unknown = (name for name, size in self.peaks.items() if size is None)
        notes = [f"NVML cannot read {name}: {self._cards[name].problem}." for name in unknown]
        return notes + [_WHOLE_CARD] * bool(self.whole)

    def sample(self, pids: Set[int]) -> None:
        for card in self._cards.values():
            self._sample_processes(card, pids)
            try:
                used = pynvml.nvmlDeviceGetMemoryInfo(card.handle).used
            except pynvml.NVMLError as error:
                card.problem = str(error)
                continue
            # From the lowest point, so that what another program frees does not hide the command's growth.
            lowest = used if card.lowest_used_bytes is None else min(card.lowest_used_bytes, used)
            card.lowest_used_bytes, card.problem = lowest, None
            card.growth_bytes = max(card.growth_bytes, used - lowest)

    def _add(self, index: int) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:
            return  # A scheduler has kept this card from us, and so from the command.
        name = f"GPU {index} ({pynvml.nvmlDeviceGetName(handle)})"
        instances = {f"{name} MIG {at}": _Card(each) for at, each in enumerate(mig_instances(handle))}
        self._cards |= instances or {name: _Card(handle)}

    def _sample_processes(self, card: _Card, pids: Set[int]) -> None:
        try:
            entries = list(pynvml.nvmlDeviceGetComputeRunningProcesses(card.handle))
        except pynvml.NVMLError:
            card.listing_failed = True
            return
        with suppress(pynvml.NVMLError):  # Not every card does graphics.
            entries += pynvml.nvmlDeviceGetGraphicsRunningProcesses(card.handle)
        listed = {entry.pid: entry.usedGpuMemory for entry in entries}  # One may be in both lists.
        ours = [size for pid, size in listed.items() if pid in pids]
        card.listing_failed |= None in ours
        card.own_bytes = max(card.own_bytes, sum(filter(None, ours)))
        # Not being listed means using nothing only once NVML has shown that it lists IDs like ours.
        self._ids_are_ours |= any(ours) or (self._is_host and any(listed.values()))

    def _is_exact(self, card: _Card) -> bool:
        return self._ids_are_ours and not card.listing_failed


def _in_host_namespace() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _HOST_NAMESPACE
    except OSError:
        return False
