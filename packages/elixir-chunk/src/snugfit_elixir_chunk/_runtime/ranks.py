"""How ranks agree on their next collective, when they need not use the same weights in the same order.

Before each collective every rank says what it wants, over gloo. The request of the rank that is furthest
behind is served, by all; ranks that wanted something else ask again. At the end of a pass a rank goes on
serving until none is left in that pass. So a rank that skips a weight never leaves another waiting, and
gradients are only reduced while no rank can be between its forward pass and `zero_grad`.

All offloaded models of a process share one channel, as one backward pass may run through several.
"""

import itertools
import os
import threading
import time
import weakref
import zlib
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from snugfit import SnugfitError
from snugfit.internal.text import warn
from snugfit_elixir_chunk._collectives import Group

T = TypeVar("T")
_PATIENCE_SECONDS = 120


class Stage(IntEnum):
    FORWARD = 0
    """Also outside any pass."""
    AFTER_FORWARD = 1
    BACKWARD = 2
    AFTER_BACKWARD = 3
    MEETING = 4


class Collective(IntEnum):
    GATHER = 0
    REDUCE = 1
    END_FORWARD = 2
    END_BACKWARD = 3
    MEET = 4


class RankRequest(NamedTuple):
    stage: int
    position: int
    task: int
    subject: int = 0
    is_needed: int = 1
    """0 from a rank that has the chunk already."""
    model: int = 0

    @property
    def purpose(self) -> tuple[int, ...]:
        """Requests with the same purpose are served together. The end of a pass is that of any model's."""
        is_end = self.task in (Collective.END_FORWARD, Collective.END_BACKWARD)
        return self.task, self.subject, 0 if is_end else self.model


class _Channel:
    def __init__(self) -> None:
        new_group: Any = dist.new_group
        self.world, self.control = dist.group.WORLD, new_group(backend="gloo")
        self.models: weakref.WeakValueDictionary[int, Ranks] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()
        self.waiting_since: float | None = None
        threading.Thread(
            target=_watch, args=(weakref.ref(self),), name="snugfit-watchdog", daemon=True
        ).start()


def _watch(channel: weakref.ref[_Channel]) -> None:
    """A rank that waits in a collective of the user's own cannot be asked, but the cause can be named."""
    told = None
    while (since := getattr(channel(), "waiting_since", False)) is not False:
        if since not in (None, told) and time.monotonic() - since > _PATIENCE_SECONDS:
            told = since
            warn(
                f"This rank has waited {_PATIENCE_SECONDS} s for the others. An offloaded model is sharded, "
                "so all must take part in its calls, in reads of its weights and in state_dict(), and none "
                "may wait in another collective meanwhile. Look for code that only some ranks run, such as "
                "evaluating or saving under `if rank == 0`, and run it on all."
            )
        time.sleep(_PATIENCE_SECONDS / 4)


class Ranks:
    """Over the default process group, which is started here if a launcher has described one."""

    _latest: ClassVar[_Channel | None] = None

    def __init__(self, device: torch.device) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()
            dist.init_process_group("nccl" if device.type == "cuda" and not is_shared else "gloo")
        self.data = Group(None)
        self.rank, self.size = self.data.rank, self.data.size
        self.engine: Any = None
        self.control: Any = None
        if self.size == 1:
            return
        if Ranks._latest is None or Ranks._latest.world is not dist.group.WORLD:
            Ranks._latest = _Channel()
        self._channel, self.control = Ranks._latest, Ranks._latest.control
        self._number = next(self._channel.numbers)
        self._channel.models[self._number] = self
        if device.type == "cpu":
            self.data = Group(self.control)

    def engines(self) -> dict[int, Any]:
        """Those that share this channel, by a number that is the same on all ranks."""
        models = {0: self} if self.size == 1 else self._channel.models
        return {number: each.engine for number, each in models.items() if each.engine is not None}

    def ask(self, mine: RankRequest) -> bool:
        """Serves others until it is this request's turn. Says whether any rank needs its collective."""
        while self.size > 1:
            requests = self._exchange(mine._replace(model=self._number))
            first = min(requests)
            alike = [each.purpose == first.purpose for each in requests]
            if first.task == Collective.MEET and not all(alike):
                return False
            is_needed = any(each.is_needed for each, same in zip(requests, alike, strict=True) if same)
            if alike[self.rank]:
                return is_needed
            if is_needed:
                is_ours = first.task in (Collective.END_FORWARD, Collective.END_BACKWARD)
                (self if is_ours else self._channel.models[first.model]).engine.serve(first)
        return bool(mine.is_needed)

    def _exchange(self, mine: RankRequest) -> list[RankRequest]:
        """In one hop, where gloo's all-gather takes a hop for each rank."""
        sent = torch.tensor([mine] * self.size, device="cpu")
        self._channel.waiting_since = time.monotonic()
        try:
            dist.all_to_all_single(table := torch.empty_like(sent), sent, group=self.control)
        finally:
            self._channel.waiting_since = None
        return [RankRequest(*row) for row in table.tolist()]

    def meet(self, purpose: str) -> None:
        """Returns once every rank has come here."""
        if not self.ask(RankRequest(Stage.MEETING, 0, Collective.MEET, zlib.crc32(purpose.encode()))):
            places = "; ".join(f"rank {rank} is at {each}" for rank, each in enumerate(self.collect(purpose)))
            raise SnugfitError(
                f"The ranks of an offloaded model are out of step: {places}. All must do these."
            )

    def from_first(self, value: torch.Tensor) -> torch.Tensor:
        """Rank 0's."""
        if self.size > 1:
            value = value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            self.broadcast(value.view(-1), 0)
        return value

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return value
        wide = torch.promote_types(value.dtype, torch.float32)
        return self.add_up(value.to("cpu", wide, memory_format=torch.contiguous_format, copy=True)).div_(
            self.size
        )

    def collect(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def add_up(self, on_cpu: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(on_cpu, group=self.control)
        return on_cpu

    def broadcast(self, flat_on_cpu: torch.Tensor, source: int) -> None:
        if self.size > 1 and flat_on_cpu.numel():
            dist.broadcast(flat_on_cpu.view(torch.uint8), group=self.control, group_src=source)
