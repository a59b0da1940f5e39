"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import Meter, hookimpl

if TYPE_CHECKING:
    import torch


@hookimpl
def snugfit_meter(device: torch.device) -> Meter | None:
    from snugfit_monitor._cpu import CpuMeter
    from snugfit_monitor._cuda import CudaMeter

    if device.type == "cuda":
        return CudaMeter(device)
    return CpuMeter() if device.type == "cpu" else None
