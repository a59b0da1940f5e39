"""A step of Adam or SGD on flat tensors, from a gradient of any precision to master and rounded weights.

All tensors are 1-D, contiguous, of one length and on one device, and may start anywhere in a buffer.
`master` and the state are updated in place. `gradient` is only read, and is multiplied by `gradient_scale` in
the master's precision. `rounded` receives the new master in its own dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from snugfit_kernels._common.operator import block_limit_bytes, common_device
from snugfit_kernels._common.sizes import HALF_DTYPES
from snugfit_kernels._common.switch import UnlessItFails, uses_triton
from snugfit_kernels._optimizers.torch_private import cpu_fused_adam, cpu_fused_sgd
from snugfit_kernels._optimizers.twins import Adam, Sgd, adam_twin, sgd_twin

State = Sequence[Tensor]

_TILE = 1024  # not tuned
# On one core of an AMD EPYC, AdamW with bfloat16 gradients and weights takes 2.3 ns an element in blocks of
# 2**15, 2.1 of 2**17, 1.7 of 2**18 to 2**20, and 1.9 of 2**22.
_CPU_BLOCK_PER_THREAD = 2**18


def optimizer_step(
    rule: Adam | Sgd,
    master: Tensor,
    gradient: Tensor,
    *state: Tensor,
    rounded: Tensor | None = None,
    gradient_scale: float = 1,
) -> None:
    """Adam's `state` is its two averages, and for AMSGrad their maximum. SGD's is its momentum buffer."""
    if isinstance(rule, Adam):
        kernel, slots = "adam_kernel", 3
        update = partial(cpu_fused_adam if master.is_cpu else adam_twin, rule)
        if rule.step < 1:
            raise ValueError(f"Adam counts steps from 1, got {rule.step}. Count this step before the call.")
    else:
        kernel, slots = "sgd_kernel", 1
        update = partial(cpu_fused_sgd if master.is_cpu else sgd_twin, rule)
        if rule.momentum and not state:
            raise ValueError(f"SGD needs a momentum_buffer for a momentum of {rule.momentum}, got none.")
        state = state if rule.momentum else ()
    _check(type(rule).__name__, master, gradient, state, rounded)
    if uses_triton(master.device.type) and master.dtype == torch.float32:
        with UnlessItFails():
            written = (master, *state, *[None] * (slots - len(state)), rounded)
            _launch(kernel, gradient, written, (gradient_scale, *rule.kernel_arguments))
            return
    _in_blocks(update, master, gradient, state, rounded, gradient_scale)


def _check(name: str, master: Tensor, gradient: Tensor, state: State, rounded: Tensor | None) -> None:
    """The fused routes trust sizes and dtypes, and would write past the end of a short tensor."""
    tensors = [master, gradient, *state] + ([] if rounded is None else [rounded])
    common_device(name, tensors)
    for tensor in tensors:
        if tensor.ndim != 1 or tensor.shape != master.shape or not tensor.is_contiguous():
            raise ValueError(
                f"{name} needs contiguous 1-D tensors of one length, got shape {tuple(tensor.shape)} with "
                f"strides {tensor.stride()} for a master of shape {tuple(master.shape)}."
            )
    dtypes = [tensor.dtype for tensor in (master, *state)]
    if set(dtypes) not in ({torch.float32}, {torch.float64}):
        raise TypeError(f"{name} needs the master and its state all in float32 or float64, got {dtypes}.")
    if gradient.dtype not in (*HALF_DTYPES, master.dtype):
        raise TypeError(f"{name} needs a gradient in half precision or {master.dtype}, got {gradient.dtype}.")
    if rounded is not None and not rounded.is_floating_point():
        raise TypeError(f"{name} rounds to a floating dtype, got {rounded.dtype}.")


def _launch(
    kernel: str, gradient: Tensor, written: Sequence[Tensor | None], numbers: Sequence[float]
) -> None:
    from snugfit_kernels._optimizers import triton_kernels

    if length := len(gradient):
        launch = getattr(triton_kernels, kernel)[(-(-length // _TILE),)]
        with torch.cuda.device_of(gradient):  # Triton launches on the current device
            # Triton would compile again for an int, such as a weight decay of 0.
            launch(gradient, *written, length, *map(float, numbers), _TILE)


# Unlike no_grad, this mode may also write into tensors that were made under it.
@torch.inference_mode()
def _in_blocks(
    update: Callable[..., None],
    master: Tensor,
    gradient: Tensor,
    state: State,
    rounded: Tensor | None,
    scale: float,
) -> None:
    """A block stays in the cache from the widening of its gradient to the rounding of its weights."""
    if master.is_cpu:
        size = _CPU_BLOCK_PER_THREAD * torch.get_num_threads()
    else:
        size = block_limit_bytes(master.device.type) // master.itemsize
    # The CPU's fused operators only read the gradient, whereas the twins overwrite it.
    as_it_is = master.is_cpu and gradient.dtype == master.dtype and scale == 1
    scratch = None if as_it_is else master.new_empty(min(size, len(master)))
    for start in range(0, len(master), size):
        part = slice(start, start + size)
        weights, scaled = master[part], gradient[part]
        if scratch is not None:
            scaled = _scale_into(scratch[: len(scaled)], scaled, scale)
        update(weights, scaled, *(each[part] for each in state))
        if rounded is not None:
            rounded[part].copy_(weights)


def _scale_into(result: Tensor, gradient: Tensor, scale: float) -> Tensor:
    if gradient.dtype != result.dtype:  # `mul` would round its product to the gradient's dtype
        gradient = result.copy_(gradient)
        if scale == 1:
            return result
    return torch.mul(gradient, scale, out=result)
