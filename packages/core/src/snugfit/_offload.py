"""`snugfit.offload`."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit._call.call import check_module, example_call
from snugfit._registry import ask

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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
    """`model` and `optimizer`, with as much of their state on the host as the budgets need.

    `model(*args, **kwargs)` is a typical call, and its tensors' device is the one that computes.
    `device_budget` bounds all tensors there, and `host_budget` the state that this process keeps on the
    host. If nothing fits, `BudgetError` is raised and both objects are as they were.

    `dtype` is the one to compute in; narrower than float32, it is backed by float32 masters. With
    `max_grad_norm`, each step clips by the global norm. With no optimizer, the model is frozen for inference.
    """
    check_module(model)
    if not isinstance(optimizer, torch.optim.Optimizer | None):
        raise TypeError(
            "optimizer must be an instance, such as torch.optim.AdamW(model.parameters()), or None for "
            f"inference, but got {optimizer if isinstance(optimizer, type) else type(optimizer)}."
        )
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype must be None or one of {_DTYPES}, but got {dtype!r}.")
    if max_grad_norm is not None:
        is_number = isinstance(max_grad_norm, numbers.Real) and not isinstance(max_grad_norm, bool)
        if not is_number or not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be a positive number or None, but got {max_grad_norm!r}.")
        if optimizer is None:
            raise ValueError("max_grad_norm needs an optimizer.")
    budgets = {"device_budget": device_budget, "host_budget": host_budget}
    options = {"optimizer": optimizer, "dtype": dtype, "max_grad_norm": max_grad_norm}
    return ask("snugfit_offload", call=example_call(model, args, kwargs), **budgets, **options)  # type: ignore[no-any-return]
