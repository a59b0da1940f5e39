"""What an offloaded tensor stands for: one weight or its gradient, wherever that is kept."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.stores import StoredChunk, Weight


class Handle(Sealed):
    engine: Engine

    def __init__(
        self, weight: Weight, device: torch.device, source: Callable[[], torch.Tensor] | None
    ) -> None:
        self.weight, self.device, self.dtype = weight, device, weight.spec.kind.dtype
        self.source = source
        """Makes the value while no chunk has it: before there is an engine, or once `.data` was replaced."""
        self.epoch: int | None = None
        """For a gradient: the weight's `gradient_epoch` that it belongs to."""
        self.gradient: Any = None
        """For a weight: its latest `.grad`."""
        self._views: weakref.ref[Handle] | None = None
        self._is_of_views = False

    def for_views(self) -> Handle:
        """A weight's views share a handle, which keeps its old values if its `.data` is replaced."""
        if self._is_of_views or self.epoch is not None or self.source is not None:
            return self
        handle = None if self._views is None else self._views()
        if handle is None:
            handle = Handle(self.weight, self.device, None)
            handle.engine, handle._is_of_views, self._views = self.engine, True, weakref.ref(handle)
        return handle

    def part_from_views(self) -> None:
        views, self._views = None if self._views is None else self._views(), None
        self.meet_to_write()
        if any(self.engine.ranks.collect(views is not None)):
            old = self.on_cpu()
            if views is not None:
                views.source = lambda: old

    def of_gradient(self) -> Handle:
        handle = Handle(self.weight, self.device, None)
        handle.engine, handle.epoch = self.engine, self.weight.gradient_epoch
        return handle

    @property
    def is_gradient(self) -> bool:
        return self.epoch is not None

    @property
    def name(self) -> str:
        return self.weight.spec.name + ".grad" * self.is_gradient

    def resident(self) -> torch.Tensor | None:
        """The weight on the device, if a pass has it ready there and nothing is ever fetched."""
        if self.source is not None or self.epoch is not None or not self.engine.cache.keeps_values:
            return None
        chunk = self.weight.bundle.values
        return chunk.view_of(self.weight) if chunk.is_replica and chunk.fence.pending is None else None

    def check(self) -> None:
        if self.epoch not in (None, self.weight.gradient_epoch):
            raise SnugfitError(
                f"{self.name} was cleared or replaced since it was taken. To keep its values, clone it."
            )

    def meet_to_write(self) -> None:
        self.check()
        if self.source is not None:
            raise SnugfitError(
                f"This is a former value of {self.name}, and cannot be written into. Clone it."
            )
        self.weight.bundle.is_kept_current = False
        self.engine.meet(f"a write into {self.name}", () if self.is_gradient else [self.weight.bundle])

    def _agreed(self, whole: torch.Tensor) -> torch.Tensor:
        """Ranks that wrote different values get rank 0's weight, or the mean gradient."""
        return self.engine.ranks.mean(whole) if self.is_gradient else self.engine.ranks.from_first(whole)

    def write_back(self, held: torch.Tensor, is_copy: bool) -> None:
        """`held` is in the chunk's replica, or is a copy."""
        chunk, agreed = self.weight.bundle.chunks[self.is_gradient], self._agreed(held)
        is_copy |= agreed is not held
        if is_copy and chunk.is_replica:
            self.engine.cache.wait_for(chunk)
            chunk.view_of(self.weight).copy_(agreed)
        if is_copy or not chunk.rcache_fused:
            shards.put(self.weight, chunk.shard, agreed)
        if self.is_gradient:
            chunk.forget_norm()
        else:
            self.engine.lanes.finish(*self.weight.bundle.fences)
            shards.follow_values(self.weight)

    def assign(self, whole: torch.Tensor) -> None:
        """A master gets all of the precision that `whole` has."""
        engine, chunk = self.engine, self.weight.bundle.chunks[self.is_gradient]
        whole = whole.detach().expand(self.weight.spec.shape)
        with engine.lock, torch.no_grad():
            self.meet_to_write()
            if self.is_gradient:
                engine.before_gradient_is_used(chunk)
                shards.put(self.weight, chunk.shard, self._agreed(whole))
                chunk.forget_norm()
                self.weight.has_gradient = True
            else:
                shards.put_values(self.weight, self._agreed(whole))
            engine.cache.discard(chunk)

    def clear(self, set_to_none: bool) -> None:
        with self.engine.lock:
            self.engine.notice_pass()
            self.engine.gradients.clear([self.weight], set_to_none)

    def on_cpu(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A copy of the weight's most precise values."""
        master = self.weight.bundle.master
        with self.engine.lock, torch.no_grad():
            self.engine.meet("a copy of the weights, as in state_dict()", [self.weight.bundle])
            return shards.gathered(self.weight, master, self.engine.ranks, dtype or master.dtype)


class Residence:
    """Keeps an operator's chunks in their blocks. If those run out, the operator is given copies."""

    def __init__(self) -> None:
        self.values: dict[Handle, torch.Tensor] = {}
        self.pinned: list[Handle] = []
        self._engines: list[Engine] = []

    def take(self, handles: Iterable[Handle]) -> None:
        for handle in handles:
            if handle.source is None:
                self._pin(handle)
            else:
                self.values[handle] = handle.source().to(handle.device, handle.dtype).contiguous()
        for engine in self._engines:
            engine.prefetch()

    def let_go(self) -> None:
        """It bears an interrupt anywhere, in `take` or in itself, if it is then called again."""
        self._unpin()
        while self._engines:
            with suppress(RuntimeError):
                self._engines[-1].lock.release()
            self._engines.pop()

    def _pin(self, handle: Handle) -> None:
        handle.check()
        if (engine := handle.engine) not in self._engines:
            self._engines.append(engine)
            engine.lock.acquire()
        if (held := engine.hold(self, handle.weight, handle.is_gradient)) is None:
            self.values.update({each: self.values[each].clone() for each in self.pinned})
            self._unpin()
            held = engine.hold(self, handle.weight, handle.is_gradient)
        assert held is not None
        self.values[handle] = held
        self.pinned.append(handle)

    def _unpin(self) -> None:
        self.pinned.clear()
        for engine in self._engines:
            engine.cache.holds.pop(self, None)


def fit_together(handles: Iterable[Handle]) -> bool:
    """Whether a `Residence` can have them all, with no copy."""
    chunks: dict[Engine, set[StoredChunk]] = defaultdict(set)
    for handle in handles:
        if handle.source is not None:
            return False
        if not (chunk := handle.weight.bundle.chunks[handle.is_gradient]).rcache_fused:
            chunks[handle.engine].add(chunk)
    return all(len(own) <= engine.cache.capacity for engine, own in chunks.items())
