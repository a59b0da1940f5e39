"""`snugfit demo`: an Evoformer block, eager beside fitted."""

import time
from collections.abc import Mapping

import torch
from rich import box
from rich.console import Console
from rich.syntax import Syntax
from rich.table import Table

import snugfit
from snugfit._registry import ask
from snugfit._sizes import format_size
from snugfit.plugin import ModelSource
from snugfit_cli._measure import Run, largest_error, measure

# Large enough for activations to outweigh the outputs, and small enough for two cores or a 4 GiB card.
_CPU_SIZES = {"sequences": 64, "residues": 128}
_GPU_SIZES = {"sequences": 128, "residues": 384}


def run_demo(budget: str | None, device: str | None, sizes: Mapping[str, int], *, show_code: bool) -> None:
    with snugfit.watch(device=device) as probe:  # Checks the device, and that it can be measured.
        pass
    sizes = {**(_CPU_SIZES if probe.device.type == "cpu" else _GPU_SIZES), **sizes}
    try:
        _compare(budget, probe.device, sizes, show_code)
    except RuntimeError as error:
        # The CPU allocator's error has no class of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise snugfit.SnugfitError(
            f"{probe.device} ran out of memory: the demo also runs the model eagerly, to compare. "
            "Try fewer --residues or --sequences."
        ) from error


@torch.no_grad()
def _compare(budget: str | None, device: torch.device, sizes: dict[str, int], show_code: bool) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    source: ModelSource = ask("snugfit_model_source", name="evoformer")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    shape = ", ".join(f"{size} {name}" for name, size in sizes.items())
    console.print(f"One Evoformer block with random weights: {shape}, on {where}\n")

    torch.manual_seed(0)
    with device:
        model = source.build().eval()
        args, kwargs = source.make_inputs(sizes)
    eager = measure(lambda: model(*args, **kwargs), device)

    start = time.perf_counter()
    choices = [budget] if budget else [format_size(eager.peak_bytes // 3), "min"]
    for budget in choices:
        fitted = snugfit.fit(model, budget)
        try:
            plan = fitted.plan(*args, **kwargs)
            break
        except snugfit.BudgetError:  # Small sizes do not allow a third.
            if budget == choices[-1]:
                raise
    console.print(
        f"fitted = snugfit.fit(model, {budget!r})  # planned in {time.perf_counter() - start:.1f} s"
    )
    console.print(f"\n{plan}\n")
    if show_code:
        console.print(Syntax(plan.code, "python", background_color="default"))
    limit = None if budget in ("min", "auto") else budget
    console.print(_table(eager, measure(lambda: fitted(*args, **kwargs), device, limit)))


def _table(eager: Run, fitted: Run) -> Table:
    table = Table("measured", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("eager", "fitted", "fitted / eager"):
        table.add_column(heading, justify="right")
    peaks = (format_size(run.peak_bytes) for run in (eager, fitted))
    times = (f"{run.seconds * 1000:.1f} ms" for run in (eager, fitted))
    table.add_row("peak memory", *peaks, f"{fitted.peak_bytes / eager.peak_bytes:.2f}")
    table.add_row("time", *times, f"{fitted.seconds / eager.seconds:.2f}")
    table.add_row("largest error", "", f"{largest_error(fitted, eager):.1e}", "")
    return table
