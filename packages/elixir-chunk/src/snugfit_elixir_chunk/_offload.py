"""Offloads a model: profile it, choose a layout that all ranks share, and move its state there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit._fit.budgets import Budget
from snugfit._fit.traces import Trace
from snugfit._fit.wrappers import Options, unwrap, window_onto
from snugfit._graph.infer import CPU
from snugfit.plugin import Call
from snugfit_elixir_chunk._model import OffloadedCore, OffloadedModule, give_plain_state
from snugfit_elixir_chunk._optimizer import hand_over
from snugfit_elixir_chunk._planning import budgets, profile, rates
from snugfit_elixir_chunk._planning.choice import Activations, Division, Problem
from snugfit_elixir_chunk._planning.layout import Layout, WeightSpec
from snugfit_elixir_chunk._planning.search import Setting, Table, packings
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.lanes import Lanes
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.schedule import Schedule
from snugfit_elixir_chunk._runtime.stores import Bundle
from snugfit_elixir_chunk._takeover import Takeover, collect_gradients
from snugfit_elixir_chunk._weights import describe_weights

# What cannot be traced is given this much of the device at first.
_SHARE_FOR_THE_UNKNOWN = 0.5


def offload(
    example: Call,
    optimizer: torch.optim.Optimizer | None,
    device_budget: object,
    host_budget: object,
    dtype: torch.dtype | None,
    max_grad_norm: float | None,
) -> tuple[Any, Any]:
    model, options = unwrap(example.function)
    options = options or Options(Budget.parse("auto"), None, None, False)
    if options.compile:
        raise SnugfitError("A model that was fitted with compile=True cannot be offloaded.")
    specs, device = describe_weights(model, optimizer, dtype), _device_of(example, model)
    ranks = Ranks(device)
    _check_that_ranks_agree(ranks, model, specs)
    limits = budgets.limits(device_budget, host_budget, device, model.parameters(), ranks)
    gradients = {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None and optimizer
    }
    casts = {each.dtype: dtype for each in model.parameters() if dtype and each.is_floating_point()}
    with torch.inference_mode(False), torch.set_grad_enabled(optimizer is not None):
        takeover, core = Takeover(model, device), OffloadedCore(model, options, device, casts)
        owners = [each for each in model.modules() if next(each.parameters(recurse=False), None) is not None]
        hooks = [each.register_state_dict_post_hook(give_plain_state) for each in owners]
        try:
            takeover.replace_weights(specs)
            trace = _trace(core, takeover, example, dtype)
            uses = ranks.collect(profile.weight_uses(trace, _aliases(model)))[0]
            problem, division = _agree(ranks, _problem(core, trace, specs, uses, limits, ranks))
        except BaseException:
            takeover.undo()
            for hook in hooks:
                hook.remove()
            raise
        core.engine = _build(takeover, division.choice.layout, uses, Lanes(device), ranks, max_grad_norm)
        core.room.start(core.engine, problem, division, trace)
        core.nodes = collect_gradients(takeover.parameters)
    if optimizer is not None:
        hand_over(optimizer, core)
    for name, gradient in gradients.items():
        takeover.parameters[name].grad = gradient.to_dense()
    return window_onto(model, core, OffloadedModule), optimizer


def _device_of(example: Call, model: nn.Module) -> torch.device:
    if any(each.is_meta for each in example.tensors):
        raise SnugfitError(
            "The example's tensors choose the device that computes, so they cannot be on the meta device."
        )
    devices = (each.device for each in (*example.tensors, *model.parameters()))
    device = next((each for each in devices if each.type not in ("cpu", "meta")), CPU)
    if device.type not in ("cpu", "cuda"):
        raise SnugfitError(f"snugfit.offload computes on CUDA or the CPU, not on {device}.")
    return device


def _check_that_ranks_agree(ranks: Ranks, model: nn.Module, specs: Sequence[WeightSpec]) -> None:
    buffers = [(name, each.shape, each.dtype) for name, each in model.named_buffers()]
    has_gradients = ranks.size > 1 and any(each.grad is not None for each in model.parameters())
    first, *others = ranks.collect(([*specs, *buffers], has_gradients))
    for rank, (other, _) in enumerate(others, 1):
        if other != first[0]:
            odd = next(each for each in (*other, *first[0]) if each not in other or each not in first[0])
            raise SnugfitError(f"Ranks 0 and {rank} have different models or optimizers: only one has {odd}.")
    if any(flag for _, flag in (first, *others)):
        raise SnugfitError(
            "The model has gradients of each rank's own. Call zero_grad() before snugfit.offload."
        )


def _trace(core: OffloadedCore, takeover: Takeover, example: Call, dtype: torch.dtype | None) -> Trace:
    """Buffers keep their precision, which rotary frequencies need, unless the model cannot run so."""
    takeover.place_buffers()
    trace = core.trace(example)
    if dtype is not None and profile.mixes_precisions(trace, dtype):
        takeover.place_buffers(dtype)
        trace = core.trace(example)
    if core.inputs.keep_what_is_widened(example, trace):
        trace = core.trace(example)
    if isinstance(error := getattr(trace.capture, "error", None), TypeError):
        raise SnugfitError(f"The example call fails: {error}") from error
    return trace


def _aliases(model: nn.Module) -> dict[str, str]:
    names = {id(each): name for name, each in model.named_parameters()}
    return {alias: names[id(each)] for alias, each in model.named_parameters(remove_duplicate=False)}


def _problem(
    core: OffloadedCore,
    trace: Trace,
    specs: Sequence[WeightSpec],
    uses: Sequence[Sequence[str]],
    limits: tuple[budgets.Limit, budgets.Limit],
    ranks: Ranks,
) -> Problem:
    by_name, rounded = {spec.name: spec for spec in specs}, trace.facts.rounded
    order = dict.fromkeys([*(name for use in uses for name in use), *by_name])
    device = next(core.model.parameters()).device
    measured = ranks.collect(rates.measure(device, ranks.data, limits[0].nbytes))[0]
    # Most operators past a gap will read no more than a weight and its bias, which are neighbours.
    together = [*uses, *zip(order, list(order)[1:], strict=False)] if trace.capture.gap else uses
    setting = Setting(ranks.size, measured, together, rounded)
    tables = [Table(each, setting) for each in packings([by_name[name] for name in order], ranks.size)]
    buffers = sum(rounded(each.numel() * each.element_size()) for each in core.model.buffers())
    other = buffers + core.room.input_bytes + profile.output_allowance(trace)
    return Problem(
        tables,
        *limits,
        other,
        partial(_as_asked, core, trace, limits[0].nbytes),
        partial(core.room.within, trace),
    )


def _as_asked(core: OffloadedCore, trace: Trace, device_bytes: int) -> Activations:
    asked = core.room.as_asked(trace)
    unknown = int(_SHARE_FOR_THE_UNKNOWN * device_bytes) if trace.capture.gap else 0
    return replace(asked, nbytes=max(asked.nbytes, unknown))


def _agree(ranks: Ranks, problem: Problem) -> tuple[Problem, Division]:
    """Ranks may have examples of different sizes. The most crowded one chooses the packing for all."""
    first = _refused_together(ranks, problem.solve)
    crowding = first.activations.nbytes + problem.other_bytes, problem.tables.index(first.table)
    table = problem.tables[max(ranks.collect(crowding))[1]]
    problem = replace(problem, tables=[table])
    return problem, _refused_together(ranks, lambda: first if table is first.table else problem.solve())


def _refused_together(ranks: Ranks, solve: Callable[[], Division]) -> Division:
    refusal = None
    try:
        division = solve()
    except BudgetError as error:
        refusal = error.minimum_bytes, str(error)
    if refusals := [each for each in ranks.collect(refusal) if each]:
        raise BudgetError(max(refusals)[1], minimum_bytes=max(refusals)[0])
    return division


def _build(
    takeover: Takeover,
    layout: Layout,
    uses: Sequence[Sequence[str]],
    lanes: Lanes,
    ranks: Ranks,
    max_grad_norm: float | None,
) -> Engine:
    # The first chunks go to the device and the last to the host. Begin with those that free memory.
    is_on_card = any(each.is_cuda for each in takeover.originals.values())
    order, bundles = list(enumerate(layout.packing.chunks)), {}
    filled = order[::-1] if is_on_card else order
    values = takeover.values([name for _, chunk in filled for name in chunk.offsets], ranks)
    with torch.no_grad():
        for index, chunk in filled:
            bundles[index] = Bundle(index, chunk, takeover.weights, lanes, ranks.data, layout.places[index])
            takeover.fill(bundles[index], values)
        numbers = [takeover.weights[name].bundle.values.number for use in uses for name in use]
        forward = [number for at, number in enumerate(numbers) if numbers[at - 1 : at] != [number]]
        schedule = Schedule({("forward", False): forward, ("forward", True): [*forward, *forward[-2::-1]]})
        engine = Engine([bundles[index] for index, _ in order], layout, lanes, ranks, schedule, max_grad_norm)
        takeover.connect(engine)
    return engine
