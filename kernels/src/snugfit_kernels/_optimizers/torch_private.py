"""Torch's fused steps for the CPU, which are private."""

import torch
from torch import Tensor

from snugfit_kernels._optimizers.twins import Adam, Sgd


def cpu_fused_adam(adam: Adam, master: Tensor, gradient: Tensor, *state: Tensor) -> None:
    """`adam_twin` in one pass, which only reads `gradient`."""
    operator = torch._fused_adamw_ if adam.decoupled else torch._fused_adam_
    operator(
        [master],
        [gradient],
        [state[0]],
        [state[1]],
        state[2:],
        [master.new_full((), adam.step, dtype=torch.float32)],
        lr=adam.lr,
        beta1=adam.beta1,
        beta2=adam.beta2,
        weight_decay=adam.weight_decay,
        eps=adam.eps,
        amsgrad=len(state) == 3,
        maximize=False,
    )


def cpu_fused_sgd(sgd: Sgd, master: Tensor, gradient: Tensor, *state: Tensor) -> None:
    """`sgd_twin` in one pass, which only reads `gradient`."""
    torch._fused_sgd_(
        [master],
        [gradient],
        state,
        weight_decay=sgd.weight_decay,
        momentum=sgd.momentum,
        lr=sgd.lr,
        dampening=sgd.dampening,
        nesterov=sgd.nesterov,
        maximize=False,
        is_first_step=sgd.first,
    )
