"""Adds gradients up as autograd makes them, and reduces each chunk once it is complete."""

from collections.abc import Iterable, Sequence

import torch

from snugfit_elixir_chunk._chunks.pool import Block
from snugfit_elixir_chunk._chunks.states import TensorState
from snugfit_elixir_chunk._collectives import squared_norm
from snugfit_elixir_chunk._runtime.cache import Cache
from snugfit_elixir_chunk._runtime.lanes import Lane, Lanes
from snugfit_elixir_chunk._runtime.ranks import Collective, RankRequest, Ranks, Stage
from snugfit_elixir_chunk._runtime.scaling import LossScale
from snugfit_elixir_chunk._runtime.stores import Bundle, StoredChunk, Weight

_ARRIVAL = (TensorState.COMPUTE, TensorState.HOLD_AFTER_BWD, TensorState.READY_FOR_REDUCE)


class Gradients:
    """A reduction adds to what the shard holds, so a chunk may be reduced at any time, and more than once."""

    def __init__(
        self,
        bundles: Sequence[Bundle],
        lanes: Lanes,
        ranks: Ranks,
        cache: Cache,
        scale: LossScale,
        takes_norms: bool,
    ) -> None:
        self._bundles, self._lanes, self._ranks, self._cache = bundles, lanes, ranks, cache
        self._scale, self._takes_norms = scale, takes_norms
        self._open: dict[StoredChunk, tuple[Block | None, set[Weight]]] = {}
        """The chunks that are being added up, oldest first, each with the weights that have arrived."""
        cache.reclaim = self._reclaim

    def add(self, weight: Weight, gradient: torch.Tensor) -> None:
        chunk = weight.bundle.gradients
        assert chunk is not None
        if chunk not in self._open:
            self._start(chunk, None if chunk.rcache_fused else self._take_block(chunk))
        tensor, arrived = chunk.tensors[weight], self._open[chunk][1]
        factor = weight.bundle.gradient_scale / LossScale.running / self._ranks.size
        if factor > torch.finfo(gradient.dtype).max:  # A backward pass that was not scaled.
            gradient, factor = gradient.float() * factor, 1.0
        chunk.view_of(weight).add_(gradient, alpha=factor)
        weight.has_gradient = True
        if weight not in arrived:
            arrived.add(weight)
            for state in _ARRIVAL:
                chunk.tensor_trans_state(tensor, state)
        if chunk.reduce_check:
            self.flush(chunk)

    def is_open(self, chunk: StoredChunk) -> bool:
        return chunk in self._open

    def flush(self, chunk: StoredChunk) -> None:
        if chunk in self._open:
            self._ranks.ask(
                RankRequest(Stage.BACKWARD, self._cache.schedule.position, Collective.REDUCE, chunk.number)
            )
            self.reduce(chunk)

    def flush_all(self) -> None:
        for chunk in list(self._open):
            self.flush(chunk)

    def reduce(self, chunk: StoredChunk) -> None:
        """Every rank does this at once. One that has no gradients for the chunk adds zeros."""
        if chunk not in self._open:
            self._start(chunk, None if chunk.rcache_fused else self._cache.spare)
        block, _ = self._open[chunk]
        chunk.l2_norm_flag = self._takes_norms
        with self._lanes.on(Lane.REDUCE, chunk.fence, self._cache.fence_of(chunk, block)):
            del self._open[chunk]  # Not before the wait, where Ctrl-C is likely to land.
            chunk.end_sum()
        if block is not None and block is not self._cache.spare:
            self._cache.give_back(block)

    def share_flags(self) -> None:
        """A weight that any rank used has a gradient on all."""
        weights = [weight for bundle in self._bundles for weight in bundle.weights]
        flags = torch.tensor([each.has_gradient for each in weights], dtype=torch.int32, device="cpu")
        for weight, count in zip(weights, self._ranks.add_up(flags).tolist(), strict=True):
            weight.has_gradient = count > 0

    def clear(self, weights: Iterable[Weight], set_to_none: bool) -> None:
        """Only marks them: most often a whole chunk is cleared, and is then never read."""
        for weight in weights:
            if weight.has_gradient and (chunk := weight.bundle.gradients) is not None:
                self.flush(chunk)
                weight.bundle.dropped.add(weight)
                weight.has_gradient = not set_to_none
                weight.gradient_epoch += set_to_none

    def is_empty(self, bundle: Bundle) -> bool:
        live = (each for each in bundle.weights if each.has_gradient and each not in bundle.dropped)
        return not bundle.holds_gradients or (bool(bundle.dropped) and next(live, None) is None)

    def settle(self, bundle: Bundle) -> None:
        """Makes the shard hold what `.grad` stands for, before it is read."""
        chunk = bundle.gradients
        assert chunk is not None
        if bundle.holds_gradients and not bundle.dropped:
            return
        parts = [each.owned_by(self._ranks.rank)[1] for each in bundle.dropped]
        self._cache.discard(chunk)
        self._lanes.finish(chunk.fence)
        if self.is_empty(bundle):
            parts, bundle.gradient_scale = [slice(None)], self._scale.value
        for part in parts:
            chunk.shard[part].zero_()
        chunk.forget_norm()
        bundle.holds_gradients = True
        bundle.dropped.clear()

    def norm(self, bundles: Iterable[Bundle]) -> float:
        """Over all ranks. The bundles are settled."""
        squares: dict[torch.device, list[torch.Tensor]] = {}
        chunks = [bundle.gradients for bundle in bundles if bundle.gradients]
        self._lanes.finish(*(chunk.fence for chunk in chunks))
        for chunk in chunks:
            square = squared_norm(chunk.shard) if chunk.squared_norm is None else chunk.squared_norm
            squares.setdefault(square.device, []).append(square / chunk.bundle.gradient_scale**2)
        total = sum(torch.stack(each).sum().item() for each in squares.values())
        return self._ranks.add_up(torch.tensor(total, dtype=torch.float64, device="cpu")).sqrt().item()

    def _take_block(self, chunk: StoredChunk) -> Block:
        """It may serve another rank's reduction of this very chunk, so it comes before all of `_start`."""
        if not self.is_empty(chunk.bundle):
            self._lanes.join(chunk.fence)  # An interrupt in this wait must not lose the block.
        self._cache.discard(chunk)
        # A chunk with an unused weight is never complete, and must not crowd the weights out.
        if sum(not each.rcache_fused for each in self._open) >= max(self._cache.capacity // 2, 1):
            self._reclaim()
        block = self._cache.take_block()
        assert block is not None, "gradients arrive between operators, when no block is in use"
        return block

    def _reclaim(self) -> bool:
        oldest = next((chunk for chunk in self._open if not chunk.rcache_fused), None)
        if oldest is not None:
            self.flush(oldest)
        return oldest is not None

    def _start(self, chunk: StoredChunk, block: Block | None) -> None:
        bundle = chunk.bundle
        if keep := not self.is_empty(bundle):
            self.settle(bundle)
            self._lanes.join(chunk.fence)
        else:
            bundle.gradient_scale = self._scale.value
        self._cache.discard(chunk)
        self._lanes.join(self._cache.fence_of(chunk, block))
        chunk.start_sum(block, keep)
        bundle.holds_gradients, self._open[chunk] = True, (block, set())
        bundle.dropped.clear()
