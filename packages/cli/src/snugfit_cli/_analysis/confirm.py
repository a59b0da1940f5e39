"""Really runs the lengths that `snugfit limit` found: measured, and on CUDA under a cap on the allocator."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

import snugfit
from snugfit.internal.devices import hardware
from snugfit.internal.planning import USABLE
from snugfit.internal.text import format_size
from snugfit_cli._analysis.measure import Step, timed
from snugfit_cli._terminal.failures import OutOfMemory, blamed_on
from snugfit_cli._terminal.output import working
from snugfit_cli._workloads.inputs import tensors_of
from snugfit_cli._workloads.workload import Workload

# The allocator takes segments of 2 and 20 MiB for smaller tensors, however little they hold.
_SEGMENT_SLACK_BYTES = 64 << 20


@dataclass(frozen=True)
class Confirmation:
    length: int
    holds: bool
    """It ran, and its measured peak was within the budget."""
    peak_bytes: int | None = None
    seconds: float | None = None
    cap_bytes: int | None = None
    """What the CUDA allocator could reserve beyond the weights and inputs; None if there was no cap."""
    note: str = ""


def confirm_lengths(
    workload: Workload, along: Sequence[str], budget: int, eager: int, fitted: int
) -> dict[str, Confirmation]:
    """On CUDA it also tries the plain model at the fitted length, which the cap should stop."""
    is_capped = workload.device.type == "cuda"
    # The cap counts what the allocator reserves, so it has the margin that a budget of "auto" leaves.
    cap = int(budget / USABLE) + _SEGMENT_SLACK_BYTES if is_capped else None
    runs = {}
    for name, length in (("eager", eager), ("fitted", fitted)):
        if length:
            runs[name] = _confirm(_Trial(workload, along, length, budget, name), cap)
    if cap is not None and fitted > eager:
        try:
            beyond = _Trial(workload, along, fitted, budget, "eager").run(cap)
        except snugfit.SnugfitError as error:  # A library may report want of memory as something else.
            return {**runs, "eager_at_fitted_length": Confirmation(fitted, False, note=str(error))}
        outcome = (
            "ran out of memory" if beyond.peak_bytes is None else f"took {format_size(beyond.peak_bytes)}"
        )
        note = (
            f"The allocator was capped at {format_size(cap)} beyond weights and inputs: the budget, and a "
            f"margin for fragmentation. Under that cap, eager at {fitted:,} {outcome}."
        )
        runs["eager_at_fitted_length"] = replace(beyond, note=note)
    return runs


def _confirm(trial: "_Trial", cap: int | None) -> Confirmation:
    result, note = trial.run(cap), ""
    if result.peak_bytes is None and cap is not None and not result.note:
        # Without the cap, the live peak tells fragmentation from a wrong prediction.
        result = trial.run(None)
        note = (
            f"{trial.name.capitalize()} at {trial.length:,} ran out of memory under the cap, and was run "
            "again without it. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True lessens fragmentation. "
        )
        # How the plain model fragments is no promise of ours; how a plan does is.
        result = replace(result, holds=result.holds and trial.name == "eager")
    if result.peak_bytes is None and not result.note:
        note += f"{trial.name.capitalize()} at {trial.length:,} does not fit in what the device has free."
    elif result.peak_bytes is not None and result.peak_bytes > trial.budget:
        note += (
            f"{trial.name.capitalize()} went {format_size(result.peak_bytes - trial.budget)} over the budget."
        )
    return replace(result, note=(note + result.note).strip())


@dataclass(frozen=True)
class _Trial:
    workload: Workload
    along: Sequence[str]
    length: int
    budget: int
    name: str

    def run(self, cap: int | None) -> Confirmation:
        """With no peak if the device ran out."""
        doing = f"Running {self.name} at {','.join(self.along)}={self.length}"
        try:
            with working(doing), blamed_on(doing):
                return self._measured(cap)
        except OutOfMemory:
            return Confirmation(self.length, False, cap_bytes=cap)
        except snugfit.BudgetError as error:
            return Confirmation(self.length, False, note=f"With real inputs the plan was refused. {error}")
        finally:
            self.workload.model.zero_grad()

    def _measured(self, cap: int | None) -> Confirmation:
        workload, sizes = self.workload, dict.fromkeys(self.along, self.length)
        _release(workload.device)
        if workload.device.type == "cpu":  # A host that runs out ends the process, with no error to catch.
            inputs = sum(each.nbytes for _, each in tensors_of(workload.inputs("meta", sizes)))
            if inputs + self.budget > hardware(workload.device).free_bytes():
                raise MemoryError
        step = Step(workload, workload.model, workload.inputs(workload.device, sizes))
        if self.name == "fitted":
            fitted = snugfit.fit(workload.model, self.budget, outputs=workload.request.outputs)
            with workload.grad_mode():
                fitted.plan(*step.arguments[0], **step.arguments[1])  # So that the time is the call's own.
            step = replace(step, function=fitted)
        with snugfit.watch(device=workload.device):
            pass  # It takes cuBLAS's one-time workspace, which no budget counts.
        with _capped(workload.device, cap), snugfit.watch(device=workload.device) as usage:
            seconds = timed(step)
        return Confirmation(self.length, usage.peak_bytes <= self.budget, usage.peak_bytes, seconds, cap)


def _release(device: torch.device) -> None:
    """A failed run's traceback holds its tensors in a cycle, and cached blocks would add to a cap."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


@contextmanager
def _capped(device: torch.device, cap: int | None) -> Iterator[None]:
    """The allocator may reserve `cap` bytes more than it does now."""
    if cap is None:
        yield
        return
    _release(device)
    before, total = torch.cuda.get_per_process_memory_fraction(device), torch.cuda.mem_get_info(device)[1]
    fraction = (torch.cuda.memory_reserved(device) + cap) / total
    torch.cuda.set_per_process_memory_fraction(min(fraction, before, 1.0), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(min(before, 1.0), device)
