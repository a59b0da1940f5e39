"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import CommandReading, Meter, hookimpl

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    import torch


@hookimpl
def snugfit_meter(device: torch.device) -> Meter | None:
    from snugfit_monitor._cpu import CpuMeter
    from snugfit_monitor._cuda import CudaMeter

    if device.type == "cuda":
        return CudaMeter(device)
    return CpuMeter() if device.type == "cpu" else None


@hookimpl
def snugfit_watch_command(
    command: Sequence[str], stdout: int | None, should_stop: Callable[[CommandReading], bool]
) -> CommandReading:
    from snugfit_monitor._command import watch_command

    return watch_command(command, stdout, should_stop)
