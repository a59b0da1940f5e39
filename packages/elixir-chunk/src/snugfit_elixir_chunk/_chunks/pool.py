"""Blocks of device memory that chunks are gathered into."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from snugfit import SnugfitError


@dataclass(frozen=True)
class BlockSpec:
    numel: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if type(self.numel) is not int or self.numel <= 0:
            raise ValueError(f"A block's numel must be a positive integer, but got {self.numel!r}.")
        if not isinstance(self.dtype, torch.dtype):
            raise TypeError(f"A block's dtype must be a torch.dtype, but got {self.dtype!r}.")


_DEFAULT_SPEC = BlockSpec(1024, torch.float)


class Block:
    def __init__(self, spec: BlockSpec, device: torch.device) -> None:
        self.spec = spec
        with torch.inference_mode(False):
            self.payload = torch.zeros(spec.numel, dtype=spec.dtype, device=device)
        self._is_occupied = False


class MemoryPool:
    """Chunks take turns in the public blocks. Each private block goes to one fused chunk, for life."""

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.empty(0, device=device).device
        self.public_used_blocks: set[Block] = set()
        self._public: deque[Block] = deque()
        self._private: list[Block] = []

    def allocate_public_blocks(self, block_num: int, block_spec: BlockSpec = _DEFAULT_SPEC) -> None:
        if type(block_num) is not int or block_num < 0:
            raise ValueError(f"block_num must be an integer, 0 or more, but got {block_num!r}.")
        self._public.extend([Block(block_spec, self.device) for _ in range(block_num)])

    def allocate_private_blocks(self, specs: Iterable[BlockSpec]) -> None:
        self._private.extend([Block(spec, self.device) for spec in specs])

    def pop_public_block(self) -> Block:
        """The block that has been free for the longest."""
        if not self._public:
            raise SnugfitError(
                f"The pool has no free public block, and {len(self.public_used_blocks)} in use. "
                "Call free_public_block or allocate_public_blocks."
            )
        self.public_used_blocks.add(block := self._public.popleft())
        return block

    def free_public_block(self, block: Block) -> None:
        if block not in self.public_used_blocks:
            raise SnugfitError("The block cannot be freed: it is free already, or is not from this pool.")
        if block._is_occupied:
            raise SnugfitError("The block cannot be freed: a chunk is in it. Call release_chunk first.")
        self.public_used_blocks.remove(block)
        self._public.append(block)

    def _take_private_block(self, spec: BlockSpec) -> Block:
        for at, block in enumerate(self._private):
            if block.spec == spec:
                return self._private.pop(at)
        raise SnugfitError(f"A fused chunk needs a private block. Call allocate_private_blocks([{spec}]).")
