"""Ties the runtime together: it knows which pass is running, and serves reads, gradients and steps."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit_elixir_chunk._chunks.pool import Block, BlockSpec
from snugfit_elixir_chunk._layout import ChunkLayout, Place, Places
from snugfit_elixir_chunk._runtime.cache import Cache
from snugfit_elixir_chunk._runtime.gradients import Gradients
from snugfit_elixir_chunk._runtime.lanes import Lanes
from snugfit_elixir_chunk._runtime.ranks import Collective, RankRequest, Ranks, Stage
from snugfit_elixir_chunk._runtime.rules import Rule, Settings
from snugfit_elixir_chunk._runtime.scaling import LossScale
from snugfit_elixir_chunk._runtime.schedule import UseOrder
from snugfit_elixir_chunk._runtime.stores import Bundle, StoredChunk, Weight
from snugfit_elixir_chunk._runtime.updates import Updates, runs_of
from snugfit_elixir_chunk._torch_private import is_in_backward

# As in torch.nn.utils.clip_grad_norm_.
_CLIP_EPSILON = 1e-6


class Engine(Sealed):
    """It refers to neither the model nor autograd's nodes, so that Python can collect it with them."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        layout: ChunkLayout,
        lanes: Lanes,
        ranks: Ranks,
        schedule: UseOrder,
        max_grad_norm: float | None,
    ) -> None:
        self.bundles, self.layout, self.lanes, self.ranks = bundles, layout, lanes, ranks
        self.weights = {weight.spec.name: weight for bundle in bundles for weight in bundle.weights}
        self._trained = [bundle for bundle in bundles if bundle.spec.kind.state is not None]
        self.scale = LossScale(any(bundle.spec.kind.dtype is torch.float16 for bundle in self._trained))
        self._max_grad_norm = max_grad_norm
        self.grad_norm: float | None = None
        self.cache = Cache(bundles, lanes, ranks, schedule)
        takes_norms = max_grad_norm is not None or self.scale.is_dynamic
        self.gradients = Gradients(bundles, lanes, ranks, self.cache, self.scale, takes_norms)
        self._updates = Updates(lanes, layout.packing)
        self.lock, self._pass_lock = threading.RLock(), threading.RLock()
        self._has_moved_on = False
        ranks.engine = self
        self.rearrange(layout)

    def __reduce__(self) -> NoReturn:
        raise SnugfitError(
            "An offloaded model or optimizer cannot be pickled or copied. Use its state_dict()."
        )

    def rearrange(self, layout: ChunkLayout) -> None:
        """It is this rank's own affair. What leaves the device goes before anything comes."""
        with self.lock:
            self.gradients.flush_all()
            self._updates.restore_masters(self.bundles)
            self.cache.resize(0, layout.packing.block_bytes)
            for bundle, to in zip(self.bundles, layout.places, strict=True):
                now = bundle.places
                bundle.move(
                    Places(
                        min(now.values, to.values), min(now.gradients, to.gradients), min(now.state, to.state)
                    )
                )
            self._updates.release()
            for bundle, to in zip(self.bundles, layout.places, strict=True):
                bundle.move(to)
            self.cache.resize(layout.blocks, layout.packing.block_bytes)
            self.cache.follow_layout()
            self._updates.prepare(self.bundles)
            self.layout = layout

    @contextmanager
    def forward_pass(self, kind: Hashable) -> Iterator[None]:
        if is_in_backward():  # A checkpoint around the model runs it again.
            yield
            return
        with self._pass_lock:
            if self.cache.stage is Stage.FORWARD:
                yield
                return
            self._end_backward()
            self.lanes.join()  # The caller may have changed streams.
            self.cache.stage = Stage.FORWARD
            self.cache.schedule.start(kind)
            with self.ranks.channel.together():
                try:
                    yield
                finally:
                    self.cache.stage = None
                self.ranks.ask(RankRequest(Stage.AFTER_FORWARD, 0, Collective.END_FORWARD))

    def notice_pass(self) -> None:
        if not is_in_backward():
            self._end_backward()  # One that raised has not called back.
        elif self.cache.stage is None:
            self.cache.stage = Stage.BACKWARD
            self.ranks.channel.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        if self.cache.stage is not Stage.BACKWARD:
            return
        with self.lock:
            engines = {
                n: each for n, each in self.ranks.engines().items() if each.cache.stage is Stage.BACKWARD
            }
            for engine in engines.values():
                engine.gradients.flush_all()
                engine.cache.stage = None
            self.ranks.ask(RankRequest(Stage.AFTER_BACKWARD, 0, Collective.END_BACKWARD))
            self._share_flags(list(engines))

    def _share_flags(self, numbers: Sequence[int]) -> None:
        """For each model that any rank's backward pass went through."""
        engines = self.ranks.engines()
        for number in sorted({number for each in self.ranks.collect(numbers) for number in each}):
            engines[number].gradients.share_flags()

    def meet(self, purpose: str, masters: Sequence[Bundle] | None = None) -> None:
        """Before all ranks change or read their shards together. By default any master may be used."""
        self.notice_pass()
        self.gradients.flush_all()
        self.ranks.meet(purpose)
        with self.lock:
            self._updates.restore_masters(self.bundles if masters is None else masters)

    def serve(self, request: RankRequest) -> None:
        """Takes part in a collective that another rank needs."""
        if request.task == Collective.END_BACKWARD:
            self._share_flags([])
        elif request.task == Collective.REDUCE:
            self.gradients.reduce(self.cache.chunk(request.subject))
        elif request.task == Collective.GATHER:
            chunk, block = self.cache.chunk(request.subject), None
            if chunk is chunk.bundle.gradients:
                self.gradients.settle(chunk.bundle)
            if chunk.rcache_fused and self.gradients.is_open(chunk):
                block = Block(BlockSpec(chunk.chunk_size, chunk.chunk_dtype), self.lanes.device)
                self.lanes.share(block.payload)
            self.cache.lend(chunk, block)

    def hold(self, holder: Hashable, weight: Weight, of_gradient: bool) -> torch.Tensor | None:
        """The weight or its gradient on the device, until `holder` lets go. None if every block is held."""
        self.notice_pass()
        chunk = weight.bundle.chunks[of_gradient]
        if of_gradient:
            self.before_gradient_is_used(chunk)
        elif self.cache.stage is not None:
            self._has_moved_on |= self.cache.schedule.note(chunk.number)
        if not self.cache.bring(chunk):
            return None
        self.cache.holds.setdefault(holder, []).append(chunk)
        return chunk.view_of(weight)

    def prefetch(self) -> None:
        if self._has_moved_on:
            self._has_moved_on = False
            self.cache.prefetch()

    def before_gradient_is_used(self, chunk: StoredChunk) -> None:
        if self.scale.is_dynamic:
            raise SnugfitError(
                "With float16, gradients are stored scaled, so .grad cannot be read or written. Pass "
                "max_grad_norm to snugfit.offload to clip them, and read optimizer.grad_norm after the step."
            )
        if self.ranks.size > 1 and is_in_backward():
            raise SnugfitError("On several ranks, .grad is not complete until the backward pass has ended.")
        self.gradients.flush(chunk)
        self.gradients.settle(chunk.bundle)

    def receive(self, weight: Weight, gradient: torch.Tensor) -> None:
        if weight.bundle.gradients is None:
            raise SnugfitError(
                f"{weight.spec.name!r} got a gradient, but was frozen when the model was offloaded. "
                "Unfreeze it before snugfit.offload; it can then be frozen and unfrozen at will."
            )
        if gradient.requires_grad:
            raise SnugfitError(
                "An offloaded weight's .grad keeps no graph, so backward(create_graph=True) is refused. "
                "Use torch.autograd.grad."
            )
        with self.lock, torch.no_grad():
            self.notice_pass()
            self.lanes.join()  # Autograd delivers on the stream that `offload` was called on.
            self.gradients.add(weight, gradient)

    def step(self, update: Callable[[Sequence[Bundle], float], None]) -> None:
        """`update` gets the chunks that have gradients, and the factor that clips them."""
        with self.lock, torch.no_grad():
            self.meet("optimizer.step()", masters=())
            self.gradients.share_flags()
            bundles = [each for each in self._trained if any(w.has_gradient for w in each.weights)]
            for bundle in bundles:
                self.gradients.settle(bundle)
            if (clip := self._clip_factor(bundles)) is not None:
                update(bundles, clip)

    def fused_update(
        self, rule: Rule, groups: Sequence[Settings], bundles: Sequence[Bundle], clip: float
    ) -> None:
        self._updates.balance.start_step(bundles)
        # The link bounds the step, and a job waits for the kernels that were launched before it.
        for bundle in sorted(bundles, key=lambda each: each.places.state is not Place.HOST):
            self._update(bundle, rule, groups, clip / bundle.gradient_scale)

    def _clip_factor(self, bundles: Sequence[Bundle]) -> float | None:
        """None if the step is skipped."""
        if self._max_grad_norm is None and not self.scale.is_dynamic:
            return 1.0
        norm = self.grad_norm = self.gradients.norm(bundles)
        if self.scale.is_dynamic:
            self.scale.update(math.isfinite(norm))
            if not math.isfinite(norm):
                return None
        factor = 1.0 if self._max_grad_norm is None else self._max_grad_norm / (norm + _CLIP_EPSILON)
        return 1.0 if factor > 1 else factor

    def _update(self, bundle: Bundle, rule: Rule, groups: Sequence[Settings], factor: float) -> None:
        def settings(weight: Weight) -> Mapping[str, Any]:
            assert weight.spec.group is not None
            return groups[weight.spec.group]

        for weight in bundle.weights:
            weight.steps += weight.has_gradient and bool(rule.state(settings(weight)))
        runs = runs_of(
            bundle, lambda w: (w.spec.group, w.steps), lambda w: rule.step(settings(w), w.steps, factor)
        )
        self.cache.discard(bundle.values)
        self._updates.queue(bundle, runs)
