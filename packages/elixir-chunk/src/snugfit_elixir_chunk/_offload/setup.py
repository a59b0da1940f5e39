"""Offloads a model: profile it, choose a layout that all ranks share, and move its state there."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit.internal.devices import CPU
from snugfit.internal.memory import Curve, Point
from snugfit.internal.planning import Chooser, FitOptions, Ledger, Trace, unfitted, window_onto
from snugfit.internal.text import format_size
from snugfit.plugin import Call
from snugfit_elixir_chunk._layout import ChunkLayout, WeightSpec
from snugfit_elixir_chunk._offload.card import OffloadedDevice
from snugfit_elixir_chunk._offload.model import OffloadRuntime, give_plain_state
from snugfit_elixir_chunk._offload.optimizer import hand_over
from snugfit_elixir_chunk._offload.takeover import Takeover, collect_gradients
from snugfit_elixir_chunk._offload.weights import describe_weights
from snugfit_elixir_chunk._planning import budgets, profile, rates
from snugfit_elixir_chunk._planning.choice import Activations, Division, OffloadProblem
from snugfit_elixir_chunk._planning.search import Setting, Table, packings
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.lanes import Lanes
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.schedule import UseOrder
from snugfit_elixir_chunk._runtime.stores import Bundle

# What cannot be traced is given this much of the device at first.
_SHARE_FOR_THE_UNKNOWN = 0.5
# A call with a gap has no known minimum, but a refusal should not name a budget that leaves it nothing.
_LEAST_FOR_PARTS = 1 << 20


def offload(
    example: Call,
    optimizer: torch.optim.Optimizer | None,
    device_budget: object,
    host_budget: object,
    dtype: torch.dtype | None,
    max_grad_norm: float | None,
) -> tuple[Any, Any]:
    model, options = unfitted(example.function)
    options = options or FitOptions()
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
        takeover, runtime = Takeover(model, device), OffloadRuntime(model, options, device, casts)
        owners = [each for each in model.modules() if next(each.parameters(recurse=False), None) is not None]
        hooks = [each.register_state_dict_post_hook(give_plain_state) for each in owners]
        try:
            takeover.replace_weights(specs)
            trace = _trace(runtime, takeover, example, dtype)
            uses = ranks.collect(profile.weight_uses(trace, _aliases(model)))[0]
            buffer_bytes = sum(trace.facts.rounded(each.numel() * each.itemsize) for each in model.buffers())
            input_bytes = runtime.bytes_of(model, *runtime.inputs.cast(model, example.args, example.kwargs))
            other_bytes = buffer_bytes + input_bytes + trace.caller_bytes
            problem, division = _agree(
                ranks, _problem(runtime, trace, specs, uses, limits, ranks, other_bytes)
            )
        except BaseException:
            takeover.undo()
            for hook in hooks:
                hook.remove()
            raise
        runtime.engine = _build(takeover, division.choice.layout, uses, Lanes(device), ranks, max_grad_norm)
        runtime.device = OffloadedDevice(runtime.engine, problem, division, trace, buffer_bytes)
        runtime.chooser.shared_device = runtime.device
        runtime.nodes = collect_gradients(takeover.parameters)
    if optimizer is not None:
        hand_over(optimizer, runtime)
    for name, gradient in gradients.items():
        takeover.parameters[name].grad = gradient.to_dense()
    return window_onto(model, runtime), optimizer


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


def _trace(runtime: OffloadRuntime, takeover: Takeover, example: Call, dtype: torch.dtype | None) -> Trace:
    """Buffers keep their precision, which rotary frequencies need, unless the model cannot run so."""
    takeover.place_buffers()
    trace = runtime.trace(example)
    if dtype is not None and profile.mixes_precisions(trace, dtype):
        takeover.place_buffers(dtype)
        trace = runtime.trace(example)
    if runtime.inputs.keep_what_is_widened(example, trace):
        trace = runtime.trace(example)
    if isinstance(error := getattr(trace.capture, "error", None), TypeError):
        raise SnugfitError(f"The example call fails: {error}") from error
    return trace


def _aliases(model: nn.Module) -> dict[str, str]:
    names = {id(each): name for name, each in model.named_parameters()}
    return {alias: names[id(each)] for alias, each in model.named_parameters(remove_duplicate=False)}


def _problem(
    runtime: OffloadRuntime,
    trace: Trace,
    specs: Sequence[WeightSpec],
    uses: Sequence[Sequence[str]],
    limits: tuple[budgets.Limit, budgets.Limit],
    ranks: Ranks,
    other_bytes: int,
) -> OffloadProblem:
    by_name, rounded = {spec.name: spec for spec in specs}, trace.facts.rounded
    order = dict.fromkeys([*(name for use in uses for name in use), *by_name])
    device = next(runtime.model.parameters()).device
    measured = ranks.collect(rates.measure(device, ranks.data, limits[0].nbytes))[0]
    # Most operators past a gap will read no more than a weight and its bias, which are neighbours.
    together = [*uses, *zip(order, list(order)[1:], strict=False)] if trace.capture.gap else uses
    setting = Setting(ranks.size, measured, together, rounded)
    tables = [Table(each, setting) for each in packings([by_name[name] for name in order], ranks.size)]
    chooser = runtime.chooser
    as_asked, within = partial(_as_asked, chooser, trace, limits[0].nbytes), partial(_within, chooser, trace)
    return OffloadProblem(tables, *limits, other_bytes, as_asked, within, partial(_curve, chooser, trace))


def _as_asked(chooser: Chooser, trace: Trace, device_bytes: int) -> Activations:
    """The call under the user's own options alone."""
    if trace.capture.gap is not None:
        return Activations(max(trace.peak_bytes, int(_SHARE_FOR_THE_UNKNOWN * device_bytes)), trace.seconds)
    fitted = chooser.for_call(trace, Ledger())
    timeline = trace.timeline(fitted)
    return Activations(timeline.peak_bytes(), timeline.seconds, False, fitted.notes if fitted else ())


def _within(chooser: Chooser, trace: Trace, limit: int) -> Activations:
    if trace.capture.gap is not None:  # Its parts are fitted as they come, and may yet be refused.
        return Activations(max(limit, min(trace.peak_bytes, _LEAST_FOR_PARTS)), trace.seconds)
    fitted = chooser.plan_or_refuse(trace, limit, Ledger())
    note = f"Activations are chunked, from {format_size(trace.peak_bytes)}."
    return Activations(limit, fitted.seconds, True, (note, *fitted.notes))


def _curve(chooser: Chooser, trace: Trace, limit: int) -> Curve[None]:
    """Past a gap nothing is known, so less is taken to cost nothing, down to half."""
    return (
        chooser.curve(trace, limit)
        if trace.capture.gap is None
        else Curve([Point(limit // 2, trace.seconds, None)])
    )


def _agree(ranks: Ranks, problem: OffloadProblem) -> tuple[OffloadProblem, Division]:
    """Ranks may have examples of different sizes. The most crowded one chooses the packing for all."""
    first = _refused_together(ranks, problem.solve)
    crowding = first.activations.nbytes + problem.other_bytes, problem.tables.index(first.choice.table)
    table = problem.tables[max(ranks.collect(crowding))[1]]
    problem = replace(problem, tables=[table])
    return problem, _refused_together(
        ranks, lambda: first if table is first.choice.table else problem.solve()
    )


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
    layout: ChunkLayout,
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
        schedule = UseOrder({("forward", False): forward, ("forward", True): [*forward, *forward[-2::-1]]})
        engine = Engine([bundles[index] for index, _ in order], layout, lanes, ranks, schedule, max_grad_norm)
        takeover.connect(engine)
    return engine
