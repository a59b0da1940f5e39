"""Checksums of whole runs of memory. A model has hundreds of weights, and a launch for each would add up.

Each 32-bit word is multiplied by an odd hash of its position, and the products are added in 64 bits. That is
exact in any order, and a change of any one word changes it.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from snugfit_kernels._common.switch import UnlessItFails, uses_triton

ALIGNMENT_BYTES, BYTES_EACH = 16, 32
_BLOCK_WORDS, _SEARCHED = 8192, 256


def checksums(runs: Sequence[tuple[int, int]], device: torch.device) -> Tensor | None:
    """Each run is an address and a size in bytes, both aligned. None where there is no kernel."""
    if not uses_triton(device.type):
        return None
    counts = [size // 4 for _, size in runs]
    *starts, programs = accumulate((-(-each // _BLOCK_WORDS) for each in counts), initial=0)
    rows = [[0] * len(runs), [address for address, _ in runs], counts, starts]
    table = torch.tensor(rows, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True)
    with torch.cuda.device_of(table), UnlessItFails():
        from snugfit_kernels._checksums.triton_kernels import checksum_kernel

        checksum_kernel[(programs,)](table, len(runs), _BLOCK_WORDS, _SEARCHED)
        return table[0]
    return None
