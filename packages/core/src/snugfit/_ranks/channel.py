"""The rounds in which all ranks say what they are about to do, so that none waits for one that will not come.

A round is one exchange of a few integers over gloo, on the host. A rank that has failed says so in its next
round, and all raise. One that has died has closed its connections. One that stays away is given the timeout,
unless it is only busy inside snugfit, as with planning: a thread then answers for it.
"""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from snugfit._errors import BudgetError, SnugfitError
from snugfit._ranks.objects import gathered_objects
from snugfit._torch_private import after_backward, unobserved

T = TypeVar("T")
TIMEOUT_VARIABLE, _DEFAULT_SECONDS = "SNUGFIT_TIMEOUT_SECONDS", 600.0
_WIDTH, _BEATS = 9, 4


class Topic(IntEnum):
    BUSY = 0
    FAILED = 1
    OBJECTS = 2
    OFFLOAD = 3
    MESH = 4


_DOINGS = {
    Topic.OBJECTS: "setting a model up or saving it",
    Topic.OFFLOAD: "using an offloaded model",
    Topic.MESH: "using a sharded model",
}
_ADVICE = (
    "All ranks must take part in each call, backward pass, step and save. "
    "Look for code that only some run, such as evaluating under `if rank == 0`."
)


def timeout() -> timedelta:
    text, seconds = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_SECONDS, math.nan
    with suppress(ValueError):
        seconds = float(text)
    if not 0 < seconds <= 1e9:
        raise SnugfitError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, but is {text!r}.")
    return timedelta(seconds=seconds)


def join_launched_job(device: torch.device) -> None:
    """Starts the default process group, if a launcher has described one. NCCL refuses a shared card."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()
        dist.init_process_group("nccl" if device.type == "cuda" and not is_shared else "gloo")


class Channel:
    """Under a fake process group, the other ranks are taken to say what this one does."""

    _latest: ClassVar[Channel | None] = None

    @classmethod
    def current(cls) -> Channel:
        """That of the default process group. All ranks ask for it at the same point."""
        world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
        if cls._latest is None or cls._latest._world is not world:
            cls._latest = cls(world)
        return cls._latest

    def __init__(self, world: dist.ProcessGroup | None) -> None:
        self._world, self.timeout = world, timeout()
        self.rank, self.size = (0, 1) if world is None else (dist.get_rank(), dist.get_world_size())
        self.is_alone = self.size == 1 or "fake" in dist.get_backend_config()
        self.before_failing: Callable[[], object] = str
        """Ends whatever the others may be waiting for outside the rounds."""
        self._lock, self._busy, self._spoken_at = threading.RLock(), 0, time.monotonic()
        self._failures = 0
        """How many all ranks know of."""
        self._heard: SnugfitError | None = None
        """One that the thread was told of."""
        self._standing: SnugfitError | None = None
        """Another rank's, inside `together`. That rank has left the block, whoever catches its error here."""
        self._group = None if self.is_alone else self.new_group("gloo")
        if not self.is_alone:
            pause = self.timeout.total_seconds() / _BEATS
            threading.Thread(None, _beat, "snugfit-ranks", (weakref.ref(self), pause), daemon=True).start()

    def new_group(self, backend: str | None, members: Sequence[Sequence[int]] | None = None) -> Any:
        """This rank's, of those with `members`, with the timeout."""
        create: Any = dist.new_subgroups_by_enumeration
        with self.named_faults():
            return create(members or [list(range(self.size))], self.timeout, backend)[0]

    def exchange(self, topic: Topic, row: Sequence[int] = ()) -> list[list[int]]:
        """Each rank's row, in order."""
        if self.is_alone:
            return [list(row)] * self.size
        with self._lock:
            if self._standing is not None:
                raise self._standing
            error, self._heard = self._heard, None
            table = [] if error else self._settled_round(topic, row)
            if any(each[0] == Topic.FAILED for each in table):
                error = self._told(None)
            if error is not None:
                self._failures, self._standing = self._failures + 1, error if self._busy else None
                raise error
        if any(each[0] != topic for each in table):
            raise self.out_of_step([_DOINGS[Topic(each[0])] for each in table])
        return [each[1 : 1 + len(row)] for each in table]

    def collect(self, value: T) -> list[T]:
        with self._lock:
            self.exchange(Topic.OBJECTS)
            return self.gathered(value, self._group)

    def gathered(self, value: T, group: Any) -> list[T]:
        """With no round, so the group's ranks must have agreed on it in one."""
        if self.is_alone:
            return [value] * self.size
        with unobserved(), self.named_faults():
            return gathered_objects(value, group)

    def out_of_step(self, doings: Sequence[str]) -> SnugfitError:
        """The error for all ranks to raise."""
        self._failures += 1
        firsts = {doing: doings.index(doing) for doing in doings}
        places = "; ".join(f"rank {rank} is {doing}" for doing, rank in firsts.items())
        return SnugfitError(f"The ranks are out of step: {places}. {_ADVICE}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error inside it is raised on all ranks, and no rank times out. It must end in a round."""
        failures, self._busy, self._spoken_at = self._failures, self._busy + 1, time.monotonic()
        try:
            yield
        except Exception as error:
            if self._standing is not None and self._standing is not error:
                raise self._standing from None
            told = self._fail(error, failures)
            if isinstance(error, BudgetError) and isinstance(told, BudgetError):
                error.args = error.args if told.minimum_bytes == error.minimum_bytes else told.args
                error.minimum_bytes = told.minimum_bytes
            raise
        finally:
            self._busy, self._standing = self._busy - 1, None

    def after_backward(self, callback: Callable[[], None]) -> None:
        """From inside a backward pass. If that raises instead, so do the other ranks."""

        def finish() -> None:
            failure.detach()
            callback()

        error = SnugfitError("Its backward pass raised an error, which its own log shows.")
        failure = weakref.finalize(finish, self._fail, error, self._failures)
        failure.atexit = False
        after_backward(finish)

    @contextmanager
    def named_faults(self) -> Iterator[None]:
        """For a collective."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._failures += 1
            raise SnugfitError(
                f"A rank has probably died, or has not come within {self.timeout.total_seconds():g} s "
                f"({TIMEOUT_VARIABLE}). {_ADVICE} The ranks cannot go on until the job is started again. "
                f"The backend said: {error}"
            ) from error

    def _fail(self, error: Exception, failures: int) -> SnugfitError | None:
        """Tells the others, unless they have known of a failure since there were `failures`."""
        with self._lock, suppress(SnugfitError):
            if self.is_alone or self._failures != failures:
                return None
            self._failures += 1
            self.before_failing()
            heard, self._heard = self._heard, None
            if heard is None:
                self._round(Topic.FAILED)
                return self._told(error)
        return None

    def _told(self, own: Exception | None) -> SnugfitError:
        """What failed. The largest of the ranks' minimums is the one that works on all."""
        text = own and (str(own) if isinstance(own, SnugfitError) else f"{type(own).__name__}: {own}")
        reports = self.gathered((text, getattr(own, "minimum_bytes", None)), self._group)
        rank = max(
            (at for at, each in enumerate(reports) if each[0] is not None), key=lambda at: reports[at][1] or 0
        )
        text, minimum = reports[rank]
        message = f"On rank {rank}: {text}"
        return SnugfitError(message) if minimum is None else BudgetError(message, minimum_bytes=minimum)

    def _settled_round(self, topic: Topic, row: Sequence[int]) -> list[list[int]]:
        while True:
            table = self._round(topic, row)
            topics = {each[0] for each in table}
            if Topic.FAILED in topics or Topic.BUSY not in topics:
                return table

    def _round(self, topic: Topic, row: Sequence[int] = ()) -> list[list[int]]:
        """In one hop, where gloo's all-gather takes a hop for each rank."""
        with unobserved(), self.named_faults():
            sent = torch.tensor([[topic, *row, *[0] * (_WIDTH - len(row))]] * self.size, device="cpu")
            dist.all_to_all_single(table := torch.empty_like(sent), sent, group=self._group)
            self._spoken_at = time.monotonic()
            return table.tolist()

    def _answer_if_busy(self, pause: float) -> None:
        if self._lock.acquire(blocking=False):
            try:
                is_due = self._busy and self._heard is None and time.monotonic() - self._spoken_at > pause
                if is_due and any(each[0] == Topic.FAILED for each in self._round(Topic.BUSY)):
                    self._heard = self._told(None)
            except SnugfitError as error:
                self._heard = error
            finally:
                self._lock.release()


def _beat(reference: weakref.ref[Channel], pause: float) -> None:
    while (channel := reference()) is not None:
        channel._answer_if_busy(pause)
        del channel
        time.sleep(pause)
