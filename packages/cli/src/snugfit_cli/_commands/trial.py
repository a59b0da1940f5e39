"""`snugfit trial`: training steps on the ranks of a torchrun job, checked and timed beside FSDP2."""

import gc
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import snugfit
from snugfit import SnugfitError
from snugfit.internal.devices import CPU
from snugfit.internal.ranks import Channel, join_launched_job
from snugfit.internal.text import format_seconds, format_size, parse_size, table
from snugfit_cli._analysis.fsdp import with_fsdp
from snugfit_cli._analysis.measure import Step
from snugfit_cli._analysis.needs import optimizer_of
from snugfit_cli._analysis.planning import fit_call
from snugfit_cli._terminal.failures import blamed_on
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Exit, Report, verdict
from snugfit_cli._workloads.devices import as_typed, choose_device, name_of
from snugfit_cli._workloads.inputs import with_tensors
from snugfit_cli._workloads.workload import Workload, prepare

_WARM_STEPS, _TIMED_STEPS = 3, 3
# Of the gradients' norm. Both sides round, and in other places.
_TOLERANCES = {None: 1e-3, torch.bfloat16: 5e-2}
Spreading = Callable[[nn.Module, Callable[[], torch.optim.Optimizer]], tuple[Any, torch.optim.Optimizer]]


@dataclass(frozen=True)
class _Outcome:
    peak_bytes: int
    seconds: float
    gradients: dict[str, torch.Tensor]
    """This rank's rows, on the CPU."""


def trial(request: Request, budget: str | None, one_batch: bool) -> Report:
    dtype = None if request.dtype in (None, "float32") else getattr(torch, str(request.dtype))
    if dtype not in _TOLERANCES or request.optimizer == "none":
        raise SnugfitError("A trial trains, with an --optimizer, in float32 or with --dtype bf16.")
    device = _joined(request.device)
    channel, mesh = Channel.current(), init_device_mesh(device.type, (dist.get_world_size(),))

    def by_fsdp(model: nn.Module, make: Callable[[], torch.optim.Optimizer]) -> Any:
        return with_fsdp(model, mesh, dtype), make()

    workload, peer = _outcome(request, device, by_fsdp, one_batch, "FSDP2")
    limit, outputs = parse_size(budget) if budget else peer.peak_bytes, workload.advised_outputs

    def by_snugfit(model: nn.Module, make: Callable[[], torch.optim.Optimizer]) -> Any:
        options: Any = {"device_budget": limit, "device": device, "dtype": dtype, "outputs": outputs}
        fitted = snugfit.fit(
            model, optimizer=(own := make()), mesh=mesh, data_parallel=not one_batch, **options
        )
        return fitted, own

    ours = _outcome(request, device, by_snugfit, one_batch, "snugfit")[1]
    error = _relative_error(ours.gradients, peer.gradients, channel)
    agrees, holds = error <= _TOLERANCES[dtype], ours.peak_bytes <= limit
    code = Exit.FITS if agrees and holds else Exit.OVER_BUDGET if agrees else Exit.OUR_FAULT
    ways = {"FSDP2 with checkpointing": peer, "snugfit": ours}
    rows = [[name, format_size(x.peak_bytes), format_seconds(x.seconds)] for name, x in ways.items()]
    options = [f'device_budget="{budget or as_typed(limit)}"', "optimizer=optimizer", f"mesh={channel.size}"]
    options += [*["data_parallel=True"] * (not one_batch), *[f"dtype={dtype}"] * bool(dtype)]
    line = f"model = {fit_call(None, outputs, *options)}"
    finding = f"The gradients differ by {error:.1e} of their norm, which is "
    finding += "rounding." if agrees else "more than rounding. Please report this."
    lines = [
        *workload.heading(),
        f"On {channel.size} × {name_of(device)}, with {'one batch for all' if one_batch else 'a batch each'}",
        "",
        *table([["", "largest peak", "step"], *rows], "<>>"),
        "",
        verdict(finding + f" The budget of {format_size(limit)} was passed." * (not holds), code),
        f"  {line}",
    ]
    figures = {
        k: {"peak_bytes": x.peak_bytes, "seconds": x.seconds} for k, x in (("fsdp", peer), ("fitted", ours))
    }
    data = {**workload.data(), **figures, "ranks": channel.size, "budget_bytes": limit, "line": line}
    data["gradient_error"], is_first = error if error < float("inf") else None, channel.rank == 0
    dist.destroy_process_group()
    if not is_first:  # Rank 0 reports. A failure here would have torchrun stop it first.
        raise SystemExit(0)
    return Report(data, lines, code)


def _joined(given: str | None) -> torch.device:
    if (device := choose_device(given, must_be_here=True)).type == "cuda":
        device = choose_device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}")
    join_launched_job(device)
    if not dist.is_initialized():
        raise SnugfitError(
            "A trial needs several ranks. Start it as: torchrun --nproc-per-node 2 -m snugfit_cli trial MODEL"
        )
    return device


def _outcome(
    request: Request, device: torch.device, spread: Spreading, one_batch: bool, name: str
) -> tuple[Workload, _Outcome]:
    """The gradients are those of a first pass in eval mode, where dropout draws nothing."""
    gc.collect()
    workload, channel = prepare(replace(request, dtype="float32"), CPU, real=True), Channel.current()
    workload = replace(workload, request=replace(workload.request, outputs=workload.advised_outputs))
    shift, source = 0 if one_batch else channel.rank, optimizer_of(workload)
    assert source is not None
    with blamed_on(f"Training with {name}"), snugfit.watch(device=device) as usage:
        model, optimizer = spread(workload.model, lambda: source.make(workload.model.parameters()))
        given = with_tensors(workload.inputs(device), lambda x: x.roll(shift, -1) if x.ndim else x)
        step, times = Step(workload, model, given), []
        model.eval()
        step()
        named: Any = model.named_parameters()
        gradients = {path: _on_host(x.grad.to_local()) for path, x in named if x.grad is not None}
        model.train()
        for _ in range(_WARM_STEPS + _TIMED_STEPS):
            optimizer.zero_grad()
            channel.collect(None)
            start = time.perf_counter()
            step()
            optimizer.step()
            torch.get_device_module(device).synchronize(device)
            times.append(time.perf_counter() - start)
    own = usage.peak_bytes, statistics.median(times[_WARM_STEPS:])
    peaks, seconds = zip(*channel.collect(own), strict=True)
    workload.model.zero_grad()
    shown = replace(prepare(request, device), request=replace(request, outputs=workload.request.outputs))
    return shown, _Outcome(max(peaks), max(seconds), gradients)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """In NumPy's memory, so that a trial on the CPU does not count it."""
    return torch.from_numpy(tensor.cpu().numpy().copy())


def _relative_error(
    ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor], channel: Channel
) -> float:
    """A gradient that one side lacks counts as zeros."""
    differences = (ours.get(name, 0) - theirs.get(name, 0) for name in ours.keys() | theirs.keys())
    own = [
        sum(float(torch.linalg.vector_norm(x)) ** 2 for x in each) for each in (differences, theirs.values())
    ]
    error, norm = map(sum, zip(*channel.collect(own), strict=True))
    return float(error / (norm or 1)) ** 0.5  # type: ignore[no-any-return]
