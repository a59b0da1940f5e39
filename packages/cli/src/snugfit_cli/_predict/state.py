"""What weights, gradients and optimizer state take, on the device or offloaded, as `fit` lays them out."""

from dataclasses import dataclass

import torch

from snugfit.internal.devices import hardware
from snugfit_cli._analysis.needs import optimizer_memory
from snugfit_cli._terminal.choices import FUSED
from snugfit_cli._workloads.workload import Workload

# Offloading packs the weights into at most so many blocks, and its cache has one in use and three under way.
_MOST_CHUNKS, _LEAST_BLOCKS, _BLOCKS_TO_OVERLAP = 256, 2, 4
# It updates pieces of a thirty-second of a block, up to this many elements, with 80 bytes of buffers each.
_LARGEST_PIECE, _BYTES_A_PIECE = 1 << 23, 80
# An update reads and writes the state, at about half of the rate of a plain copy.
_UPDATE_PASSES = 4


@dataclass(frozen=True)
class StateSizes:
    weight_bytes: int
    gradient_bytes: int
    buffer_bytes: int
    resident_bytes: int
    """The three, and the plain optimizer's state."""
    resident_step_bytes: int
    """The temporaries of that optimizer's step."""
    moment_bytes: int
    """Offloaded: the optimizer's state, and float32 masters."""
    least_bytes: int
    """Offloaded: what stays on the device in any case."""
    overlap_bytes: int
    """How much more lets copies run ahead."""
    own_step_bytes: int
    """Offloaded: what the step of an optimizer that is not fused needs on the device."""
    update_seconds: float
    link_bytes_per_second: float

    @property
    def offloaded_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.moment_bytes

    def offloaded(self, room: int, call_seconds: float) -> tuple[int, float]:
        """With so many bytes of the device: the bytes on the host, and the seconds of a step."""
        overlaps = room >= self.least_bytes + self.overlap_bytes
        spare, away = room - self.least_bytes - self.overlap_bytes * overlaps, []
        for size in (self.weight_bytes, self.gradient_bytes, self.moment_bytes):
            away.append(max(size - spare, 0))
            spare = max(spare - size, 0)
        weights, gradients, moments = (each / self.link_bytes_per_second for each in away)
        copies = weights * (2 if self.gradient_bytes else 1) + gradients
        seconds = max(call_seconds, copies) if overlaps else call_seconds + copies
        # The fused update sends state both ways at once. An optimizer's own step takes turns.
        update = (moments + gradients) * (2 if self.own_step_bytes else 1)
        return sum(away), seconds + update + self.update_seconds


def state_of(workload: Workload, optimizer: str) -> StateSizes:
    here, weights = hardware(workload.device), [each for _, each in workload.weights()]
    trained = [each for each in weights if each.requires_grad and workload.request.train]
    plain = [optimizer_memory(optimizer, each.shape, each.dtype) for each in trained]
    wide = [
        optimizer_memory(optimizer, x.shape, torch.promote_types(x.dtype, torch.float32)) for x in trained
    ]
    masters = sum(4 * each.numel() for each in trained if each.itemsize < 4)
    own_steps = [
        12 * a.numel() + b.state_bytes + b.temporary_bytes for a, b in zip(trained, wide, strict=True)
    ]
    weight_bytes, gradient_bytes = (sum(x.nbytes for x in each) for each in (weights, trained))
    buffers = sum(here.rounded(each.nbytes) for _, each in workload.weights(buffers=True))
    # The allocator may round each tensor up.
    tensors = [each.nbytes for each in (*weights, *trained)]
    state = sum(size + 3 * (here.rounded(size) - size) for size, *_ in plain)
    temporaries = sorted(here.rounded(each.temporary_bytes) for each in plain)
    least, block = min(_layouts(weights, set(trained)))
    return StateSizes(
        weight_bytes=weight_bytes,
        gradient_bytes=gradient_bytes,
        buffer_bytes=buffers,
        resident_bytes=sum(map(here.rounded, tensors)) + state + buffers,
        resident_step_bytes=sum(temporaries if workload.device.type == "cuda" else temporaries[-2:]),
        moment_bytes=masters + sum(each.state_bytes for each in wide),
        least_bytes=here.rounded(least) + buffers,
        overlap_bytes=(_BLOCKS_TO_OVERLAP - _LEAST_BLOCKS) * block,
        own_step_bytes=0 if optimizer in (*FUSED, "none") else max(own_steps, default=0),
        update_seconds=_UPDATE_PASSES * (gradient_bytes + state) / here.rates.bytes_per_second,
        link_bytes_per_second=here.link_bytes_per_second,
    )


def _layouts(weights: list[torch.Tensor], trained: set[torch.Tensor]) -> list[tuple[int, int]]:
    """For each size of block: the least on the device, where larger weights stay, and that size."""
    total, found = sum(each.nbytes for each in weights), []
    for size in sorted({each.nbytes for each in weights}, reverse=True)[:4] or [0]:
        block = max(size, total // _MOST_CHUNKS)
        large = sum(each.nbytes * (1 + (each in trained)) for each in weights if each.nbytes > block)
        staging = _BYTES_A_PIECE * min(max(block // 32, 4096), _LARGEST_PIECE) * bool(trained)
        found.append((large + _LEAST_BLOCKS * block + staging, block))
    return found
