"""How ranks agree on their next collective, when they need not use the same weights in the same order.

Before each collective every rank says what it wants, over gloo. The request of the rank that is furthest
behind is served, by all; ranks that wanted something else ask again. At the end of a pass a rank goes on
serving until none is left in that pass. So a rank that skips a weight never leaves another waiting, and
gradients are only reduced while no rank can be between its forward pass and `zero_grad`.

All offloaded models of a process ask in the same rounds, as one backward pass may run through several.
"""

import itertools
import weakref
import zlib
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from snugfit import SnugfitError
from snugfit.internal.ranks import Channel, Topic, join_launched_job
from snugfit_elixir_chunk._collectives import Group

T = TypeVar("T")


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


class _Shared:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.control = channel, channel.new_group("gloo")
        self.models: weakref.WeakValueDictionary[int, Ranks] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()


class Ranks:
    """Over the default process group, which is started here if a launcher has described one."""

    _latest: ClassVar[_Shared | None] = None

    def __init__(self, device: torch.device) -> None:
        join_launched_job(device)
        self.data, self.channel = Group(None), Channel.current()
        self.rank, self.size = self.data.rank, self.data.size
        self.engine: Any = None
        self.control: Any = None
        if self.size == 1:
            return
        if self.channel.is_alone:  # Making a gloo group on a fake one's store would crash the process.
            raise SnugfitError(
                "Offloading needs real ranks, but the process group is a fake one. "
                "Only snugfit.fit with a mesh, and snugfit.shard, run under that."
            )
        if Ranks._latest is None or Ranks._latest.channel is not self.channel:
            Ranks._latest = _Shared(self.channel)
        self._shared, self.control = Ranks._latest, Ranks._latest.control
        self._number = next(self._shared.numbers)
        self._shared.models[self._number] = self
        if device.type == "cpu":
            self.data = Group(self.control)

    def engines(self) -> dict[int, Any]:
        """Those that share this channel, by a number that is the same on all ranks."""
        models = {0: self} if self.size == 1 else self._shared.models
        return {number: each.engine for number, each in models.items() if each.engine is not None}

    def ask(self, mine: RankRequest) -> bool:
        """Serves others until it is this request's turn. Says whether any rank needs its collective."""
        while self.size > 1:
            rows = self.channel.exchange(Topic.OFFLOAD, mine._replace(model=self._number))
            requests = list(map(RankRequest._make, rows))
            first = min(requests)
            alike = [each.purpose == first.purpose for each in requests]
            if first.task == Collective.MEET and not all(alike):
                return False
            is_needed = any(each.is_needed for each, same in zip(requests, alike, strict=True) if same)
            if alike[self.rank]:
                return is_needed
            if is_needed:
                is_ours = first.task in (Collective.END_FORWARD, Collective.END_BACKWARD)
                (self if is_ours else self._shared.models[first.model]).engine.serve(first)
        return bool(mine.is_needed)

    def meet(self, purpose: str) -> None:
        """Returns once every rank has come here."""
        if not self.ask(RankRequest(Stage.MEETING, 0, Collective.MEET, zlib.crc32(purpose.encode()))):
            raise self.channel.out_of_step([f"at {each}" for each in self.collect(purpose)])

    def from_first(self, value: torch.Tensor) -> torch.Tensor:
        """Rank 0's."""
        if self.size > 1:
            self.channel.exchange(Topic.OBJECTS)  # Rank 0 may be slow to read it, or fail to.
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
        return self.channel.collect(value)

    def add_up(self, on_cpu: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(on_cpu, group=self.control)
        return on_cpu

    def broadcast(self, flat_on_cpu: torch.Tensor, source: int) -> None:
        if self.size > 1 and flat_on_cpu.numel():
            dist.broadcast(flat_on_cpu.view(torch.uint8), group=self.control, group_src=source)
