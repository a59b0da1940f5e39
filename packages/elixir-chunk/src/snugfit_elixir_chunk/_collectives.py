"""Collectives over a buffer of which each rank owns an equal slice. They work in place."""

from typing import Any

import torch
import torch.distributed as dist

# CPU kernels add a norm's squares up in float32, and convert narrower types first.
_NORM_PIECE = 1 << 16


class Group:
    """A process group. None is the default group, or this process alone if there is none."""

    def __init__(self, handle: dist.ProcessGroup | None) -> None:
        self.handle = handle
        is_shared = handle is not None or (dist.is_available() and dist.is_initialized())
        self.rank, self.size = (dist.get_rank(handle), dist.get_world_size(handle)) if is_shared else (0, 1)

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        length = len(whole) // self.size
        return whole[self.rank * length : (self.rank + 1) * length]

    def gather(self, whole: torch.Tensor) -> None:
        if self.size == 1:
            return
        raw = whole.view(torch.uint8)
        if self._is_nccl(whole):
            _collective("all_gather_single", "all_gather_into_tensor")(raw, self.own(raw), self.handle)
            return
        # gloo's all-gather and reduce-scatter each allocate a second whole buffer.
        slices = enumerate(raw.chunk(self.size))
        works = [dist.broadcast(s, group=self.handle, group_src=r, async_op=True) for r, s in slices]
        for work in filter(None, works):
            work.wait()

    def add_up(self, whole: torch.Tensor) -> None:
        """This rank's slice becomes the sum over all ranks. The other slices are left undefined."""
        if self.size > 1 and self._is_nccl(whole):
            reduce_scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
            reduce_scatter(self.own(whole), whole, group=self.handle)
        elif self.size > 1:
            dist.all_reduce(whole, group=self.handle)

    def _is_nccl(self, tensor: torch.Tensor) -> bool:
        """`get_backend` has no name for a group that was started without one."""
        return tensor.is_cuda and "cuda:nccl" in dist.get_backend_config(self.handle)


def _collective(name: str, older_name: str) -> Any:
    """Where torch has the new name, the older one warns."""
    return getattr(dist, name, None) or getattr(dist, older_name)


def squared_norm(flat: torch.Tensor) -> torch.Tensor:
    """In float64, on the tensor's device."""
    wide = torch.promote_types(flat.dtype, torch.float32)
    pieces = flat.split(_NORM_PIECE) if flat.is_cpu else (flat,)
    return (
        torch.stack([torch.linalg.vector_norm(each, dtype=wide) for each in pieces]).double().square().sum()
    )
