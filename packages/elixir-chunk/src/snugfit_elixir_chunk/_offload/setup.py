"""Offloads a model: profile it, choose a layout that all ranks share, and move its state there."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import Inputs
from snugfit.internal.devices import hardware
from snugfit.internal.planning import Trace
from snugfit.plugin import Call
from snugfit_elixir_chunk._layout import ChunkLayout, Place, WeightSpec
from snugfit_elixir_chunk._offload.card import OffloadedDevice
from snugfit_elixir_chunk._offload.fused_optimizer import FusedOptimizer
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.optimizer import hand_over
from snugfit_elixir_chunk._offload.plain_state import give_plain_state
from snugfit_elixir_chunk._offload.problem import Setup, divided, problem_of
from snugfit_elixir_chunk._offload.streamed_optimizer import StreamedOptimizer
from snugfit_elixir_chunk._offload.takeover import Takeover, collect_gradients
from snugfit_elixir_chunk._offload.weights import describe_weights
from snugfit_elixir_chunk._planning import profile
from snugfit_elixir_chunk._planning.choice import Division
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.lanes import Lanes
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.rules import rule_for
from snugfit_elixir_chunk._runtime.scaling import unmarked
from snugfit_elixir_chunk._runtime.schedule import UseOrder
from snugfit_elixir_chunk._runtime.stores import Bundle
from snugfit_elixir_chunk._torch_private import state_dict_hooks


def offload(
    setup: Setup,
    held: Holdings,
    example: Call | None,
    is_beaten: Callable[[Division, Trace | None, Callable[[], Trace]], bool] | None = None,
) -> OffloadRuntime | None:
    """If it raises, or its layout `is_beaten`, the model and the optimizer are as they were."""
    with setup.ranks.channel.together():
        runtime = _offloaded(setup, held, example, is_beaten)
        setup.ranks.collect(None)
    return runtime


def _offloaded(
    setup: Setup,
    held: Holdings,
    example: Call | None,
    is_beaten: Callable[[Division, Trace | None, Callable[[], Trace]], bool] | None,
) -> OffloadRuntime | None:
    model, options, asked, device, ranks, _, neighbours = setup
    neighbours.make_way()
    optimizer, dtype = asked.optimizer, asked.dtype
    specs, state_on_cpu = describe_weights(model, held, optimizer, dtype, device)
    _check_that_ranks_agree(ranks, model, specs)
    gradients = {
        name: each.grad for name, each in held.weights.items() if each.grad is not None and optimizer
    }
    casts = {each.dtype: dtype for each in model.parameters() if dtype and each.is_floating_point()}
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(torch.is_grad_enabled() and bool(optimizer)),
        ExitStack() as undo,
    ):
        takeover, runtime = (
            Takeover(model, held, device),
            OffloadRuntime(model, options, device, Inputs(casts, device, unmarked), neighbours),
        )
        undo.callback(takeover.undo)
        for owner in (
            each for each in model.modules() if each is model or list(each.parameters(recurse=False))
        ):
            if give_plain_state not in state_dict_hooks(owner):  # It may have been offloaded before.
                undo.callback(owner.register_state_dict_post_hook(give_plain_state).remove)
        takeover.replace_weights(specs)
        takeover.place_buffers()
        specs = takeover.files.marked(list(takeover.weights.values()), ranks)
        trace = None if example is None else suited_trace(runtime, example, dtype)
        uses = ranks.collect(profile.weight_uses(trace, takeover.weights) if trace else [])[0]
        staying = (*model.buffers(), *held.kept.values())
        buffer_bytes = sum(hardware(device).rounded(each.numel() * each.itemsize) for each in staying)
        other_bytes = buffer_bytes
        if example and trace:
            arguments = runtime.inputs.cast(example.function, example.args, example.kwargs)
            other_bytes += runtime.bytes_of(model, *arguments) + trace.caller_bytes
        problem, division = divided(
            setup, runtime, problem_of(setup, runtime, trace, specs, uses, other_bytes), trace
        )
        if is_beaten and example and is_beaten(division, trace, partial(runtime.trace_whole, example)):
            return None
        undo.pop_all()
        takeover.commit(division.choice.table.uses_disk)
        runtime.held = held
        runtime.engine = _build(
            takeover, division.choice.layout, uses, Lanes(device), ranks, asked.max_grad_norm
        )
        runtime.room = runtime.chooser.shared_device = OffloadedDevice(
            runtime.engine, problem, division, trace, buffer_bytes
        )
        runtime.returns = takeover.returns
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
    trace = runtime.inputs.suited_trace(runtime.model, example, dtype, partial(runtime.trace, example))
    if isinstance(error := getattr(trace.capture, "error", None), TypeError):
        raise SnugfitError(f"The example call fails: {error}") from error
    return trace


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
    # Another rank's file may differ from rank 0's.
    ready = {at for at, each in enumerate(layout.places) if each.values is Place.DISK and ranks.size == 1}
    values = takeover.values(
        [name for at, chunk in filled if at not in ready for name in chunk.offsets], ranks
    )
    with torch.no_grad():
        for index, chunk in filled:
            bundles[index] = Bundle(
                index,
                chunk,
                takeover.weights,
                lanes,
                ranks.data,
                layout.places[index],
                layout.packing.block_bytes,
            )
            takeover.fill(bundles[index], None if index in ready else values)
        numbers = [takeover.weights[name].bundle.values.number for use in uses for name in use]
        forward = [number for at, number in enumerate(numbers) if numbers[at - 1 : at] != [number]]
        schedule = UseOrder({("forward", False): forward, ("forward", True): [*forward, *forward[-2::-1]]})
        engine = Engine([bundles[index] for index, _ in order], layout, lanes, ranks, schedule, max_grad_norm)
        takeover.connect(engine)
    return engine
