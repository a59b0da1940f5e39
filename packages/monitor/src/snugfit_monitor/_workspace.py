"""Makes cuBLAS take its one-time workspaces now, so that they can be told apart from a block's tensors.

torch takes them from the caching allocator at the first product of each thread and stream, and keeps them.
Afterwards nothing says whether that was before or after the block's peak, so they cannot be subtracted.
"""

from contextlib import suppress

import torch


def take_workspaces(device: torch.device) -> None:
    """For the current stream: in this thread, and in autograd's thread if gradients are on."""
    if torch.cuda.is_current_stream_capturing():
        return
    # With no room for a workspace, a block that needs none can still be measured.
    with suppress(torch.OutOfMemoryError), torch.autocast(device.type, enabled=False):
        _multiply(device)
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            # Empty, as autograd's thread may free its tensors only after the watch has read its baseline.
            leaf = torch.zeros(0, device=device, requires_grad=True)
            result = leaf.clone()
            result.register_hook(lambda _: _multiply(device))
            torch.autograd.grad(result, leaf, torch.zeros_like(leaf))


def _multiply(device: torch.device) -> None:
    square = torch.zeros(16, 16, dtype=torch.float32, device=device)
    torch.mm(square, square)
    torch.addmm(square[0], square, square)  # A bias selects cuBLASLt, which has a workspace of its own.
