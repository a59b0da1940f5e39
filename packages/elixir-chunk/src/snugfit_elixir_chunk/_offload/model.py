"""Runs a model's calls in what its state leaves of the device: as plain tensors, or offloaded."""

import types
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import Inputs, Sealed
from snugfit.internal.devices import hardware, is_left_on_host
from snugfit.internal.planning import Budget, Chooser, FitOptions, FitRuntime, Plan, Trace, with_state
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.neighbours import Neighbours
from snugfit_elixir_chunk._offload.room import LiveGraph
from snugfit_elixir_chunk._runtime import scaling
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._torch_private import node_number, parameters_of

_UNLIMITED = 1 << 62


class RoomRuntime(Sealed):
    """`fit`'s runtime, held to what a `Room` has free."""

    room: Any

    def __init__(
        self,
        model: nn.Module,
        options: FitOptions,
        device: torch.device,
        inputs: Inputs,
        neighbours: Neighbours,
    ) -> None:
        self.model, self.device, self.inputs, self._neighbours = model, device, inputs, neighbours
        self.host_bytes = 0
        """For activations."""
        # A budget that the user gave `fit` holds as well.
        budget = Budget(None, _UNLIMITED, False) if options.budget.is_auto else options.budget
        self.chooser = Chooser(budget, options.fuse, options.compile, self._host_bytes, only_if_sure=True)
        self.fitted, self._own_host_bytes = FitRuntime(options, self.chooser), options.host_budget.fixed_bytes

    def _host_bytes(self, device: torch.device) -> int:
        return self.host_bytes if self._own_host_bytes is None else min(self.host_bytes, self._own_host_bytes)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._as_pass(self.fitted.call, function, args, kwargs)

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if not Call(method, args, kwargs).tensors:  # Housekeeping, which one rank may do alone.
            return self.fitted.method(method, args, kwargs)
        return self._as_pass(self.fitted.method, method, args, kwargs)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Plan:
        plan = self.fitted.plan(function, *self._started(function, args, kwargs))
        whole = self.room.plan
        return with_state(
            plan, repr(whole), whole._placements, whole._notes, whole._bars, whole._budget_bytes
        )

    def _as_pass(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if self.fitted.is_bypassed:
            return function(*args, **kwargs)
        first = node_number()
        with self._forward_pass(function):
            result = run(function, *self._started(function, args, kwargs))
            graph = self.room.end_call()
        outputs = Call(function, [result], {}).tensors if torch.is_grad_enabled() else []
        self._watch([each for each in outputs if each.grad_fn is not None], graph, first)
        return result

    def _forward_pass(self, function: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def _watch(self, outputs: list[torch.Tensor], graph: LiveGraph, first_node: int) -> None:
        for node in {each.grad_fn for each in outputs}:
            node.register_prehook(partial(_release, graph))  # type: ignore[union-attr]

    def _started(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = self.inputs.cast(function, args, kwargs)
        self.room.start_call(self.bytes_of(function, args, kwargs))
        return args, kwargs

    def bytes_of(self, function: Any, args: Any, kwargs: Any) -> int:
        """The call's inputs, and what others hold beside it."""
        here = [
            each
            for each in Call(function, args, kwargs).tensors
            if each.device == self.device and not is_left_on_host(each)
        ]
        own = sum(hardware(self.device).in_blocks(each.numel() * each.itemsize) for each in here)
        return own + self._neighbours.held_bytes(here)


def _release(graph: LiveGraph, gradients: object) -> None:
    graph.nbytes = 0


class OffloadRuntime(RoomRuntime):
    """Makes each call a pass of the engine."""

    engine: Engine
    held: Holdings
    nodes: list[Any]
    """Those of autograd that divert the gradients."""
    returns: list[Callable[[], object]]
    """They make the weights plain again."""
    state_on_cpu: Collection[str] = ()
    """What an optimizer's own step wants there."""

    def __init__(
        self,
        model: nn.Module,
        options: FitOptions,
        device: torch.device,
        inputs: Inputs,
        neighbours: Neighbours,
    ) -> None:
        super().__init__(model, options, device, inputs, neighbours)
        self.parameters = dict(model.named_parameters())
        self._slots = [
            (module, name, parameter, f"{path}.{name}".lstrip("."))
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]

    def trace(self, example: Call) -> Trace:
        function = example.function
        return self.fitted.trace(function, *self.inputs.cast(function, example.args, example.kwargs))

    def trace_whole(self, example: Call) -> Trace:
        function = example.function
        return self.fitted.trace_whole(function, *self.inputs.cast(function, example.args, example.kwargs))

    def _forward_pass(self, function: Any) -> AbstractContextManager[None]:
        return self.engine.forward_pass((getattr(function, "__name__", "forward"), torch.is_grad_enabled()))

    def _watch(self, outputs: list[torch.Tensor], graph: LiveGraph, first_node: int) -> None:
        super()._watch(outputs, graph, first_node)
        for node in {each.grad_fn for each in outputs}:
            node.register_prehook(partial(_begin_backward, self.engine))  # type: ignore[union-attr]
        if self.engine.scale.is_dynamic:
            scaling.mark_outputs(outputs, range(first_node, node_number()))

    def check_weights(self) -> None:
        for module, name, parameter, path in self._slots:
            if parameters_of(module).get(name) is not parameter:
                raise SnugfitError(
                    f"{path!r} was replaced after the model was offloaded, as by .to() or "
                    "load_state_dict(assign=True), and would no longer be trained. Write into it with copy_."
                )


def _begin_backward(engine: Engine, gradients: object) -> None:
    """Seen here, at the outputs: a reentrant checkpoint's own backward pass ends before this one does."""
    engine.notice_pass()
