"""How ranks agree on their next collective, when they need not use the same weights in the same order.

Before each collective every rank says what it wants, over gloo. The request of the rank that is furthest
behind is served, by all; ranks that wanted something else ask again. At the end of a pass a rank goes on
serving until none is left in that pass. So a rank that skips a weight never leaves another waiting, and
gradients are only reduced while no rank can be between its forward pass and `zero_grad`.
"""

from __future__ import annotations

import os
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from snugfit import SnugfitError
from snugfit._errors import SnugfitWarning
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


class Task(IntEnum):
    GATHER = 0
    REDUCE = 1
    END_FORWARD = 2
    END_BACKWARD = 3
    MEET = 4


class Request(NamedTuple):
    stage: int
    position: int
    task: int
    subject: int = 0
    is_needed: int = 1
    """0 from a rank that has the chunk already."""


class Ranks:
    """Over the default process group, which is started here if a launcher has described one."""

    def __init__(self, device: torch.device) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count()
            dist.init_process_group("nccl" if device.type == "cuda" and not is_shared else "gloo")
        self.data = Group(None)
        self.rank, self.size = self.data.rank, self.data.size
        new_group: Any = dist.new_group
        self.control = new_group(backend="gloo") if self.size > 1 else None
        if self.size > 1 and device.type == "cpu":
            self.data = Group(self.control)
        self.serve: Callable[[Request], None] = lambda request: None

    def ask(self, mine: Request) -> bool:
        """Serves others until it is this request's turn. Says whether any rank needs its collective."""
        while self.size > 1:
            # One hop, where gloo's all-gather takes a hop for each rank.
            sent = torch.tensor([mine] * self.size, device="cpu")
            dist.all_to_all_single(table := torch.empty_like(sent), sent, group=self.control)
            requests = [Request(*row) for row in table.tolist()]
            first = min(requests)
            alike = [(each.task, each.subject) == (first.task, first.subject) for each in requests]
            if first.task == Task.MEET and not all(alike):
                return False
            # A rank that only serves sends the same bytes as one that asked.
            is_needed = any(each.is_needed for each, same in zip(requests, alike, strict=True) if same)
            if alike[self.rank]:
                return is_needed
            if is_needed:
                self.serve(first)
        return bool(mine.is_needed)

    def meet(self, purpose: str) -> None:
        """Returns once every rank has come here."""
        if self.size == 1:
            return
        with self.patiently(purpose):
            if self.ask(Request(Stage.MEETING, 0, Task.MEET, zlib.crc32(purpose.encode()))):
                return
        places = "; ".join(f"rank {rank} is at {each}" for rank, each in enumerate(self.collect(purpose)))
        raise SnugfitError(f"The ranks of an offloaded model are out of step: {places}. All must do these.")

    @contextmanager
    def patiently(self, purpose: str) -> Iterator[None]:
        """A rank that waits in a collective of the user's own cannot be asked, but the cause can be named."""
        message = (
            f"Rank {self.rank} has waited {_PATIENCE_SECONDS} s for the other ranks at {purpose}. "
            "An offloaded model is sharded, so every rank must take part."
        )
        timer = threading.Timer(_PATIENCE_SECONDS, warnings.warn, (message, SnugfitWarning))
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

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
