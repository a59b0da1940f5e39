"""Offloads a model: profile it, choose a layout that all ranks share, and move its state there."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit.internal.devices import hardware
from snugfit.internal.memory import Curve, Point
from snugfit.internal.planning import Chooser, DeviceOptions, FitOptions, Ledger, Trace
from snugfit.internal.text import format_size
from snugfit.plugin import Call
from snugfit_elixir_chunk._layout import ChunkLayout, WeightSpec
from snugfit_elixir_chunk._offload.card import OffloadedDevice
from snugfit_elixir_chunk._offload.fused_optimizer import FusedOptimizer
from snugfit_elixir_chunk._offload.inputs import Inputs
from snugfit_elixir_chunk._offload.model import OffloadRuntime, give_plain_state
from snugfit_elixir_chunk._offload.optimizer import hand_over
from snugfit_elixir_chunk._offload.streamed_optimizer import StreamedOptimizer
from snugfit_elixir_chunk._offload.takeover import Takeover, cast_buffers, collect_gradients
from snugfit_elixir_chunk._offload.weights import describe_weights
from snugfit_elixir_chunk._planning import budgets, profile, rates
from snugfit_elixir_chunk._planning.choice import Activations, Division, OffloadProblem
from snugfit_elixir_chunk._planning.search import Setting, Table, packings
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.lanes import Lanes
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.rules import rule_for
from snugfit_elixir_chunk._runtime.schedule import UseOrder
from snugfit_elixir_chunk._runtime.stores import Bundle

# What cannot be traced is given this much of the device at first.
_SHARE_FOR_THE_UNKNOWN = 0.5
# A call with a gap has no known minimum, but a refusal should not name a budget that leaves it nothing.
_LEAST_FOR_PARTS = 1 << 20
# How many large tensors an optimizer's own step may have at once, each of which the allocator rounds up.
_STEP_TENSORS = 16
# State that takes this share of a step to copy once travels for most of it: it goes both ways, twice.
_BUSY_SHARE = 0.125


class Setup(NamedTuple):
    """All that is known of a model's job before its first call."""

    model: nn.Module
    options: FitOptions
    asked: DeviceOptions
    device: torch.device
    ranks: Ranks
    limits: budgets.Limits


def offload(
    setup: Setup, example: Call | None, is_wanted: Callable[[Division], bool] = lambda _: True
) -> OffloadRuntime | None:
    """If it raises, or the layout is not wanted, the model and the optimizer are as they were."""
    model, options, asked, device, ranks, _ = setup
    optimizer, dtype = asked.optimizer, asked.dtype
    if options.compile:
        raise SnugfitError("A model that was fitted with compile=True cannot be offloaded.")
    specs, state_on_cpu = describe_weights(model, optimizer, dtype, device)
    _check_that_ranks_agree(ranks, model, specs)
    gradients = {
        name: each.grad for name, each in model.named_parameters() if each.grad is not None and optimizer
    }
    casts = {each.dtype: dtype for each in model.parameters() if dtype and each.is_floating_point()}
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(torch.is_grad_enabled() and bool(optimizer)),
        ExitStack() as undo,
    ):
        takeover, runtime = (
            Takeover(model, device),
            OffloadRuntime(model, options, device, Inputs(casts, device)),
        )
        undo.callback(takeover.undo)
        for owner in (each for each in model.modules() if list(each.parameters(recurse=False))):
            undo.callback(owner.register_state_dict_post_hook(give_plain_state).remove)
        takeover.replace_weights(specs)
        takeover.place_buffers()
        trace = None if example is None else suited_trace(runtime, example, dtype)
        uses = ranks.collect(profile.weight_uses(trace, _aliases(model)) if trace else [])[0]
        buffer_bytes = sum(hardware(device).rounded(each.nbytes) for each in model.buffers())
        other_bytes = buffer_bytes
        if example and trace:
            arguments = runtime.inputs.cast(example.function, example.args, example.kwargs)
            other_bytes += runtime.bytes_of(model, *arguments) + trace.caller_bytes
        problem, division = _divided(
            setup, runtime, _problem(setup, runtime, trace, specs, uses, other_bytes), trace
        )
        if not is_wanted(division):
            return None
        undo.pop_all()
        runtime.engine = _build(
            takeover, division.choice.layout, uses, Lanes(device), ranks, asked.max_grad_norm
        )
        runtime.room = runtime.chooser.shared_device = OffloadedDevice(
            runtime.engine, problem, division, trace, buffer_bytes
        )
        runtime.nodes, runtime.state_on_cpu = collect_gradients(takeover.parameters), state_on_cpu
    if optimizer is not None:
        hand_over(optimizer, FusedOptimizer if rule_for(optimizer) else StreamedOptimizer, runtime)
    while gradients:
        name, gradient = gradients.popitem()
        takeover.parameters[name].grad = gradient.to_dense()
    return runtime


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


def suited_trace(runtime: OffloadRuntime, example: Call, dtype: torch.dtype | None) -> Trace:
    """Buffers keep their precision, which rotary frequencies need, unless the model cannot run so."""
    trace = runtime.trace(example)
    if dtype is not None and profile.mixes_precisions(trace, dtype):
        cast_buffers(runtime.model, dtype)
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
    setup: Setup,
    runtime: OffloadRuntime,
    trace: Trace | None,
    specs: Sequence[WeightSpec],
    uses: Sequence[Sequence[str]],
    other_bytes: int,
) -> OffloadProblem:
    """With no trace, the state may fill the device until a call asks for room."""
    device, ranks, limits, chooser = setup.device, setup.ranks, setup.limits, runtime.chooser
    by_name, step_bytes = {spec.name: spec for spec in specs}, max(spec.own_step_bytes for spec in specs)
    order = dict.fromkeys([*(name for use in uses for name in use), *by_name])
    measured = ranks.collect(rates.measure(device, ranks.data, limits.device.nbytes))[0]
    measured = replace(measured, cpu_update=1.0) if step_bytes else measured  # Only ours runs on the CPU.
    # Most operators past a gap will read no more than a weight and its bias, which are neighbours.
    together = uses if trace and not trace.capture.gap else [*uses, *pairwise(order)]
    setting = Setting(ranks.size, measured, together, hardware(device).rounded)
    tables = [Table(each, setting) for each in packings([by_name[name] for name in order], ranks.size)]
    step_bytes += _STEP_TENSORS * (hardware(device).rounded(step_bytes) - step_bytes)
    if trace is None:
        none = Activations(0, 0.0)
        return OffloadProblem(
            tables, *limits, other_bytes, lambda: none, lambda _: none, lambda _: Curve([]), step_bytes
        )
    as_asked, within = (
        partial(_as_asked, chooser, trace, limits.device.nbytes),
        partial(_within, chooser, trace),
    )
    curve = partial(_curve, chooser, trace)
    return OffloadProblem(tables, *limits, other_bytes, as_asked, within, curve, step_bytes)


def _as_asked(chooser: Chooser, trace: Trace, device_bytes: int) -> Activations:
    """The call under the user's own options alone."""
    if trace.capture.gap is not None:
        return Activations(max(trace.peak_bytes, int(_SHARE_FOR_THE_UNKNOWN * device_bytes)), trace.seconds)
    fitted = chooser.for_call(trace, Ledger())
    timeline = trace.timeline(fitted)
    notes, host_bytes = (fitted.notes, fitted.host_bytes) if fitted else ((), 0)
    return Activations(timeline.peak_bytes(), timeline.seconds, False, notes, host_bytes)


def _within(chooser: Chooser, trace: Trace, limit: int) -> Activations:
    if trace.capture.gap is not None:  # Its parts are fitted as they come, and may yet be refused.
        return Activations(max(limit, min(trace.peak_bytes, _LEAST_FOR_PARTS)), trace.seconds)
    fitted = chooser.plan_or_refuse(trace, limit, Ledger())
    note = f"Activations are chunked, from {format_size(trace.peak_bytes)}."
    return Activations(limit, fitted.seconds, True, (note, *fitted.notes), fitted.host_bytes)


def _curve(chooser: Chooser, trace: Trace, limit: int) -> Curve[None]:
    """Past a gap nothing is known, so less is taken to cost nothing, down to half."""
    return (
        chooser.curve(trace, limit)
        if trace.capture.gap is None
        else Curve([Point(limit // 2, trace.seconds, None)])
    )


def _divided(
    setup: Setup, runtime: OffloadRuntime, problem: OffloadProblem, trace: Trace | None
) -> tuple[OffloadProblem, Division]:
    """A call's plan takes the link to be free. If the state keeps it busy, activations avoid the host."""
    state_bytes = max(int(table.host_bytes.max()) for table in problem.tables)
    host_bytes, away = (
        setup.limits.for_activations(setup.device, state_bytes),
        state_bytes - problem.device.nbytes,
    )
    if host_bytes and away > 0:
        is_busy = (
            trace is None or away > _BUSY_SHARE * trace.seconds * hardware(setup.device).link_bytes_per_second
        )
        if any(setup.ranks.collect(is_busy)):
            with suppress(BudgetError):
                return _agree(setup.ranks, problem)
    runtime.host_bytes = host_bytes
    return _agree(setup.ranks, problem)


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
