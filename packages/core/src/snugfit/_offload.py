"""`snugfit.offload`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit._call.call import check_module, example_call
from snugfit._registry import ask
from snugfit._whole_device import DeviceOptions


def offload(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    device_budget: int | float | str = "auto",
    host_budget: int | float | str = "auto",
    dtype: torch.dtype | None = None,
    max_grad_norm: float | None = None,
) -> tuple[Any, Any]:
    """As `fit` with a `device_budget`, but it lays the state out at once, for an example call.

    `model(*args, **kwargs)` is a typical call, and its tensors' device is the one that computes.
    `device_budget` bounds all tensors there, and `host_budget` the state that this process keeps on the
    host. If nothing fits, `BudgetError` is raised and both objects are as they were.

    `dtype` is the one to compute in; narrower than float32, it is backed by float32 masters. With
    `max_grad_norm`, each step clips by the global norm. With no optimizer, the model is frozen for inference.
    """
    check_module(model)
    options = DeviceOptions(optimizer, device_budget, host_budget, dtype, max_grad_norm)
    return ask("snugfit_offload", call=example_call(model, args, kwargs), **vars(options))  # type: ignore[no-any-return]
