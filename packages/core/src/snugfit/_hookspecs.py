"""The hooks that plugins answer. A third party's answer comes before a built-in's."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from pathlib import Path

    import torch
    from torch import fx

    from snugfit._call.call import Call
    from snugfit._call.capture import Capture
    from snugfit._graph.facts import GraphFacts
    from snugfit._graph.fitted import FittedGraph
    from snugfit._graph.nodes import Cost
    from snugfit._graph.patterns import Rewrite
    from snugfit._hardware.rates import Rates
    from snugfit._meter import CommandReading, Meter
    from snugfit._operators.axes import Axis
    from snugfit._operators.derivatives import Derivative
    from snugfit._operators.values import OpCall
    from snugfit._quantised import QuantisedLayer
    from snugfit._sources import ModelSource, OptimizerSource, Quantisation

hookspec = pluggy.HookspecMarker("snugfit")


@hookspec(firstresult=True)
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    """What `snugfit.fit` returns for a library's own object, such as a trainer; None for any other.

    It is asked first, about modules too. `options` has each of `fit`'s other arguments by name, so a plugin
    fits what `target` holds with `snugfit.fit(part, **options)`.

    `snugfit.report` finds the fitted parts by looking through the object, so they may be fitted later. Keep
    what `snugfit.fit` returned within a few steps of it, also once the work is over: in an attribute, a
    container, a submodule, or a method or closure that you set on it. A global table is not looked in.
    A fitted function that is named `_snugfit_loss` appears there as "the loss".
    """


@hookspec
def snugfit_context_types() -> Sequence[type] | None:
    """Classes, such as a trainer's, whose instances hold much that a call does not read.

    A plan is normally dropped if anything changes that the call can reach. Of these instances only the
    attributes count that the call's code names, so a step counter or a log may change. Every plugin is asked.
    """


@hookspec(firstresult=True)
def snugfit_capture(call: Call) -> Capture | None:
    """`call` as a graph, with no activations allocated and the model left as it was."""


@hookspec(firstresult=True)
def snugfit_analyse(graph: fx.Graph, device: torch.device) -> GraphFacts | None:
    """Facts about a graph whose placeholders have `meta["tensor_meta"]`, counting bytes on `device`.

    If its output node has `meta["forward_only"]`, the backward pass may be left out.
    """


@hookspec(firstresult=True)
def snugfit_axis_rules(call: OpCall) -> Sequence[Axis] | None:
    """The axes along which `call` divides; None for an operator that this plugin does not know."""


@hookspec(firstresult=True)
def snugfit_cost(call: OpCall, rates: Rates) -> Cost | None:
    """The price of a call of a custom operator; None for an operator that this plugin does not know.

    Without an answer its workspace is not known, and plans are marked unverified. An answer also says
    that the operator has no effect beyond its schema's. `seconds` of 0 are worked out from the FLOPs and
    the bytes moved; `rates` are the device's. It is not asked about torch's own operators.
    """


@hookspec(firstresult=True)
def snugfit_derivative(call: OpCall) -> Derivative | None:
    """That of a custom operator; None for an operator that this plugin does not know.

    An answer also says that its operators have no effects, so a plan may run them again.
    """


@hookspec(firstresult=True)
def snugfit_traced_function(function: type) -> type | None:
    """A `Function` to trace in place of `function`; None for one that this plugin does not know.

    It computes the same, but where `function` calls Triton or C++ it calls custom operators. Those can have
    axis rules and costs. A call that fits as it is still runs `function`.
    """


@hookspec
def snugfit_patterns() -> Sequence[Rewrite] | None:
    """Where fused kernels go. Every plugin is asked, but none under `fuse=False`."""


@hookspec
def snugfit_rewrite(graph: fx.Graph, facts: GraphFacts) -> bool | None:
    """For what no pattern can say: changes `graph` in place, keeps its results, and says whether it did.

    Every plugin is asked in turn, each with fresh facts. None is asked under `fuse=False`.
    """


@hookspec(firstresult=True)
def snugfit_fit_graph(
    graph: fx.Graph,
    device: torch.device,
    budget_bytes: int | None,
    fuse: bool,
    compile: bool,
    similar: FittedGraph | None,
    facts: GraphFacts,
    saves_nothing: bool,
    symbolic: object,
    host_bytes: int,
) -> FittedGraph | None:
    """The fastest form of `graph` within the budget, or a `BudgetError`. `graph` is left as it is.

    With no budget: the fastest within 2% of the smallest peak. `facts` are those of `graph` on `device`.
    `similar` is always None. `symbolic` lets snugfit's own planner serve other sizes too; a plugin that
    ignores it is asked again for each size. Up to `host_bytes` of its tensors may wait on the host.

    For a graph that needs gradients, the budget covers the backward pass too. With `saves_nothing`, little
    but its inputs may stay alive between the two passes. A plugin that does not take that argument finds
    `meta["saves_nothing"]` on the output node.
    """


@hookspec(firstresult=True)
def snugfit_graph_curve(
    graph: fx.Graph, device: torch.device, budget_bytes: int, fuse: bool, facts: GraphFacts, host_bytes: int
) -> Iterable[tuple[int, float]] | None:
    """Budgets from `budget_bytes` down, each with the seconds that `snugfit_fit_graph` is likely to reach.

    It is read only as far as it is needed, so a generator suits. The budget that is chosen is then fitted.
    """


@hookspec(firstresult=True)
def snugfit_budget_for_time(
    graph: fx.Graph, device: torch.device, seconds: float, fuse: bool, facts: GraphFacts, host_bytes: int
) -> int | None:
    """The smallest budget whose plan is likely to take at most `seconds`. It is only shown to the user."""


@hookspec(firstresult=True)
def snugfit_offload(
    call: Call,
    optimizer: torch.optim.Optimizer | None,
    device_budget: int | float | str,
    host_budget: int | float | str,
    dtype: torch.dtype | None,
    max_grad_norm: float | None,
) -> tuple[Any, Any] | None:
    """The model and optimizer that `snugfit.offload` returns. `call` is the example call of the model."""


@hookspec(firstresult=True)
def snugfit_fit_device(
    model: torch.nn.Module,
    device: torch.device | None,
    optimizer: torch.optim.Optimizer | None,
    device_budget: int | float | str,
    host_budget: int | float | str,
    dtype: torch.dtype | None,
    max_grad_norm: float | None,
) -> Any:
    """What `snugfit.fit` returns when it answers for a whole device. `model` has `fit`'s other options."""


@hookspec(firstresult=True)
def snugfit_fit_mesh(
    model: torch.nn.Module, mesh: Any, data_parallel: Any, options: Mapping[str, Any]
) -> Any:
    """What `snugfit.fit` returns when it is given a mesh. `options` has each of its other arguments by
    name."""


@hookspec(firstresult=True)
def snugfit_plan_sharding(
    call: Call,
    mesh: Any,
    device_budget: int | float | str | None,
    optimizer: Any,
    placements: Mapping[str, Any],
    device: torch.device | None,
    gather_outputs: bool,
) -> Any:
    """The plan that `snugfit.plan_sharding` returns. `call` is the example call of the model."""


@hookspec(firstresult=True)
def snugfit_shard(model: torch.nn.Module, plan: Any, device_mesh: Any, gather_outputs: bool) -> Any:
    """The model that `snugfit.shard` returns; None for a plan that this plugin did not make."""


@hookspec(firstresult=True)
def snugfit_lazy_values(model: torch.nn.Module) -> Mapping[str, Callable[[], torch.Tensor]] | None:
    """For each parameter and buffer of `model` on the meta device, a function that makes its value.

    Names are those of `named_parameters` and `named_buffers`. Each call makes the same value on the CPU, in
    any order, and beside others on other threads. The model is left as it is. A tensor whose value cannot be
    had raises a `SnugfitError`.
    """


@hookspec(firstresult=True)
def snugfit_load_safetensors(model: torch.nn.Module, path: Path, strict: bool) -> Sequence[str] | None:
    """Does the work of `snugfit.load_safetensors`, and gives its warnings, if any."""


@hookspec(firstresult=True)
def snugfit_checkpoint_conversions(
    model: torch.nn.Module, keys: Sequence[str]
) -> Mapping[tuple[str, ...], Callable[[Sequence[torch.Tensor]], Mapping[str, torch.Tensor]]] | None:
    """For groups of a checkpoint's keys, a function from their tensors to those of `model`, by name.

    Other keys keep their names. Each function is first given meta tensors. One that returns a tensor that it
    was given only renames it, and one that returns none drops its keys.
    """


@hookspec(firstresult=True)
def snugfit_quantised_layer(module: torch.nn.Module) -> QuantisedLayer | None:
    """What `module` itself keeps of a quantised weight; None for a module that this plugin does not know.

    Those tensors are then counted, moved and streamed. A wrapper with `__tensor_flatten__` needs no answer.
    """


@hookspec(firstresult=True)
def snugfit_meter(device: torch.device) -> Meter | None:
    """A new meter for `device`, not yet started; None for a device that this plugin cannot measure."""


@hookspec(firstresult=True)
def snugfit_watch_command(
    command: Sequence[str], stdout: int | None, should_stop: Callable[[CommandReading], bool]
) -> CommandReading | None:
    """Runs `command` to its end, with signals passed on, and gives the peaks of its process tree.

    `stdout` is a file descriptor for its output; None is this process's own. `should_stop` gets a reading
    before the command starts, when it may raise, and then each sample. True ends the whole tree.
    """


@hookspec(firstresult=True)
def snugfit_model_source(name: str) -> ModelSource | None:
    """The model that `name` means on the command line; None for a name that this plugin does not know."""


@hookspec
def snugfit_optimizers() -> Mapping[str, OptimizerSource] | None:
    """More names for the command's `--optimizer`. Every plugin is asked, before torch is imported."""


@hookspec
def snugfit_quantisations() -> Mapping[str, Quantisation] | None:
    """Names for the command's `--quantise`. Every plugin is asked, before torch is imported."""


@hookspec
def snugfit_commands() -> Mapping[str, Callable[..., Any]] | None:
    """More commands for `snugfit`: names, and functions with typer's conventions. Every plugin is asked.

    A built-in command cannot be replaced.
    """
