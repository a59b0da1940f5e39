"""The blocks that chunks take turns in. The chunk whose next use is furthest away makes way."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import torch

from snugfit import SnugfitError
from snugfit_elixir_chunk._chunks.pool import Block, BlockSpec, MemoryPool
from snugfit_elixir_chunk._runtime.lanes import Fence, Lane, Lanes
from snugfit_elixir_chunk._runtime.ranks import Collective, RankRequest, Ranks, Stage
from snugfit_elixir_chunk._runtime.schedule import UseOrder
from snugfit_elixir_chunk._runtime.stores import Bundle, StoredChunk


class Cache:
    def __init__(self, bundles: Sequence[Bundle], lanes: Lanes, ranks: Ranks, schedule: UseOrder) -> None:
        self._bundles, self._lanes, self._ranks, self.schedule = bundles, lanes, ranks, schedule
        self._pool = MemoryPool(lanes.device)
        self._fences: dict[Block, Fence] = defaultdict(Fence)
        self._replicas: dict[StoredChunk, Block] = {}
        self.holds: dict[Hashable, list[StoredChunk]] = {}
        """The chunks that each reader has in use."""
        self.capacity = 0
        self.spare: Block | None = None
        """For collectives that only other ranks need."""
        self.stage: Stage | None = None
        """None outside any pass."""
        self.reclaim: Callable[[], bool] = lambda: False
        """Frees a block that gradients are being added up in, if there is one."""
        self.evictions, self._has_gradients, self._fetches_values = 0, False, True

    def resize(self, blocks: int, block_bytes: int) -> None:
        """No gradients may be in it."""
        for bundle in self._bundles:
            for chunk in bundle.chunks:
                self.discard(chunk)
        self._lanes.finish(*self._fences.values())
        self._fences.clear()
        self._pool, self.spare, self.capacity = MemoryPool(self._lanes.device), None, blocks
        self._pool.allocate_public_blocks(blocks, BlockSpec(block_bytes, torch.uint8))
        for block in [self._pool.pop_public_block() for _ in range(blocks)]:
            self._lanes.share(block.payload)
            self.give_back(block)
        if blocks and self._ranks.size > 1:
            self.spare, self.capacity = self._pool.pop_public_block(), blocks - 1

    def follow_layout(self) -> None:
        """Once the chunks have their places."""
        values = (each.values for each in self._bundles)
        travelling = [x.number for x in values if not x.rcache_fused or self._ranks.size > 1]
        self.schedule.follow(travelling)
        self._fetches_values = bool(travelling)
        self._has_gradients = any(x.gradients and not x.gradients.rcache_fused for x in self._bundles)

    @property
    def keeps_values(self) -> bool:
        """A pass is running, and there are no values to fetch or ranks to serve."""
        return self.stage is not None and not self._fetches_values

    def chunk(self, number: int) -> StoredChunk:
        return self._bundles[number // 2].chunks[number % 2]

    def fence_of(self, chunk: StoredChunk, block: Block | None) -> Fence:
        """Of the memory that the chunk's replica is in."""
        return chunk.fence if block is None else self._fences[block]

    def bring(self, chunk: StoredChunk) -> bool:
        """Makes the chunk a replica for the caller's stream. False if every block is in use."""
        if chunk.is_replica and self.stage is None and self._ranks.size > 1:
            # Outside a pass nothing waits for a rank whose cache differs, so each read is agreed on.
            if self._ask(chunk, is_needed=False):
                self.lend(chunk)
        elif not chunk.is_replica:
            block = None if chunk.rcache_fused else self.take_block()
            if block is None and not chunk.rcache_fused:
                return False
            self._fetch(chunk, block)
        self.wait_for(chunk)
        return True

    def wait_for(self, replica: StoredChunk) -> None:
        self._lanes.join(self.fence_of(replica, self._replicas.get(replica)))

    def prefetch(self) -> None:
        """It leaves two blocks to the gradients, which would otherwise evict what it has fetched."""
        is_shared = self.stage is Stage.BACKWARD and self._has_gradients
        room = max(self.capacity - 2 * is_shared, min(self.capacity, 2))
        for chunk in map(self.chunk, self.schedule.upcoming()):
            if (room := room - (not chunk.rcache_fused)) < 0:
                return
            if chunk.is_replica:
                continue
            # Ranks that decided by the clock would ask for different things.
            if chunk.fence.would_block and self._ranks.size == 1:
                return
            block = None if chunk.rcache_fused else self._vacate(self.schedule.next_use(chunk.number))
            if block is None and not chunk.rcache_fused:
                return
            self._fetch(chunk, block)

    def take_block(self) -> Block | None:
        return self._vacate(-1) or (self._vacate(-1) if self.reclaim() else None)

    def give_back(self, block: Block) -> None:
        self._pool.free_public_block(block)

    def discard(self, chunk: StoredChunk) -> None:
        """Ends its replica, as when the shard is about to change."""
        if chunk.is_replica:
            if self._is_held(chunk):
                raise SnugfitError(
                    "An offloaded weight or gradient cannot change while an operator reads it."
                )
            block = chunk.release_chunk()
            if self._replicas.pop(chunk, None):
                self.give_back(block)

    def lend(self, chunk: StoredChunk, block: Block | None = None) -> None:
        """This rank's part in a gather that it does not need itself."""
        block = block or (None if chunk.rcache_fused else self.spare)
        fence = chunk.fence if block is not self.spare else self.fence_of(chunk, block)
        with self._lanes.on(Lane.FETCH, chunk.fence, fence):
            chunk.lend_shard(block)
        if block is None and chunk.is_replica:  # An operator may hold it.
            self._lanes.join(chunk.fence)

    def _is_held(self, chunk: StoredChunk) -> bool:
        return any(chunk in each for each in self.holds.values())

    def _vacate(self, later_than: int) -> Block | None:
        """A free block, or that of a chunk that is not needed until after that position."""
        if len(self._pool.public_used_blocks) - (self.spare is not None) == self.capacity:
            idle = [
                (self.schedule.needed_at(c.number), c.number) for c in self._replicas if not self._is_held(c)
            ]
            if not idle or max(idle)[0] <= later_than:
                return None
            self.discard(self.chunk(max(idle)[1]))
            self.evictions += 1
        return self._pool.pop_public_block()

    def _fetch(self, chunk: StoredChunk, block: Block | None) -> None:
        if block is None and self._ranks.size == 1:
            chunk.access_chunk()  # Its shard is all of it, so nothing moves.
            return
        try:
            if block is not None:
                self._replicas[chunk] = block
            self._ask(chunk, is_needed=True)
            # The replica may outlast a call in inference mode.
            with (
                torch.inference_mode(False),
                self._lanes.on(Lane.FETCH, chunk.fence, self.fence_of(chunk, block)),
            ):
                chunk.access_chunk(block)
        except BaseException:  # Ctrl-C is likely to land in the wait for an update.
            if chunk.is_replica:
                chunk.release_chunk()
            if self._replicas.pop(chunk, None) and block:
                self.give_back(block)
            raise

    def _ask(self, chunk: StoredChunk, is_needed: bool) -> bool:
        where = (Stage.FORWARD, 0) if self.stage is None else (self.stage, self.schedule.position)
        return self._ranks.ask(RankRequest(*where, Collective.GATHER, chunk.number, is_needed))
