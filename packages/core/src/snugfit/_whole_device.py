"""What `fit` and `offload` are told when they answer for all of a device, and not only for one call."""

import numbers
from dataclasses import dataclass

import torch

from snugfit._plan.budgets import HostBudget
from snugfit._text.sizes import parse_size

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


@dataclass(frozen=True)
class DeviceOptions:
    optimizer: torch.optim.Optimizer | None
    device_budget: int | float | str
    host_budget: int | float | str
    dtype: torch.dtype | None
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        optimizer, norm = self.optimizer, self.max_grad_norm
        if not isinstance(optimizer, torch.optim.Optimizer | None):
            raise TypeError(
                "optimizer must be an instance, such as torch.optim.AdamW(model.parameters()), or None for "
                f"inference, but got {optimizer if isinstance(optimizer, type) else type(optimizer)}."
            )
        if self.dtype is not None and self.dtype not in _DTYPES:
            raise ValueError(f"dtype must be None or one of {_DTYPES}, but got {self.dtype!r}.")
        if norm is not None and (
            not isinstance(norm, numbers.Real) or isinstance(norm, bool) or not norm > 0
        ):
            raise ValueError(f"max_grad_norm must be a positive number or None, but got {norm!r}.")
        if norm is not None and optimizer is None:
            raise ValueError("max_grad_norm needs an optimizer.")
        HostBudget.parse(self.host_budget)
        self.device_bytes  # noqa: B018

    @property
    def device_bytes(self) -> int | None:
        """None for "auto"."""
        is_auto = isinstance(self.device_budget, str) and self.device_budget.strip().lower() == "auto"
        return None if is_auto else parse_size(self.device_budget, what="device_budget")

    @property
    def host_bytes(self) -> int | None:
        """None for "auto"."""
        return HostBudget.parse(self.host_budget).fixed_bytes
