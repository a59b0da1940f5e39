"""`snugfit demo`: an Evoformer block, eager beside fitted."""

from collections.abc import Mapping
from dataclasses import replace

import snugfit
from snugfit_cli._commands.run import compare
from snugfit_cli._terminal.failures import OutOfMemory
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Report
from snugfit_cli._workloads.devices import name_of
from snugfit_cli._workloads.workload import prepare

# Large enough for activations to outweigh the outputs, and small enough for two cores or a 4 GiB card.
_CPU_SIZES = {"sequences": 64, "residues": 128}
_GPU_SIZES = {"sequences": 128, "residues": 384}


def demo(budget: str | None, device: str | None, sizes: Mapping[str, int], show_code: bool) -> Report:
    with snugfit.watch(device=device) as probe:  # Checks the device, and that it can be measured.
        pass
    sizes = {**(_CPU_SIZES if probe.device.type == "cpu" else _GPU_SIZES), **sizes}
    try:
        report = compare(prepare(Request("evoformer", sizes), probe.device, real=True), budget, show_code)
    except OutOfMemory as error:
        raise snugfit.SnugfitError(
            f"{probe.device} ran out of memory: the demo also runs the model eagerly, to compare. "
            "Try fewer --residues or --sequences."
        ) from error
    shape = ", ".join(f"{size} {name}" for name, size in sizes.items())
    heading = f"One Evoformer block with random weights: {shape}, on {name_of(probe.device)}"
    return replace(report, lines=[heading, "", *report.lines])
