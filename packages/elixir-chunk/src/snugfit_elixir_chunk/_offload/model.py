"""The model that `offload` returns: a window onto the user's, as a fitted model is."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.devices import hardware
from snugfit.internal.planning import Budget, Chooser, FitOptions, FitRuntime, Trace, unwrapped
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.card import LiveGraph, OffloadedDevice
from snugfit_elixir_chunk._offload.inputs import Inputs
from snugfit_elixir_chunk._runtime import scaling
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.tensors import OffloadedParameter, OffloadedTensor
from snugfit_elixir_chunk._torch_private import node_number, parameters_of

_UNLIMITED = 1 << 62
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type", "to_empty"})


class OffloadRuntime(Sealed):
    """Makes each call a pass of the engine, and has `fit`'s runtime run it in what the state leaves."""

    engine: Engine
    device: OffloadedDevice
    nodes: list[Any]
    """Those of autograd that divert the gradients."""

    def __init__(
        self,
        model: nn.Module,
        options: FitOptions,
        device: torch.device,
        casts: dict[torch.dtype, torch.dtype],
    ) -> None:
        self.model, self._device, self.inputs = model, device, Inputs(casts)
        # A budget that the user gave `fit` holds as well.
        budget = Budget(None, _UNLIMITED, False) if options.budget.is_auto else options.budget
        self.chooser = Chooser(budget, options.fuse, False, lambda _: 0, only_if_sure=True)
        self._fitted = FitRuntime(options, self.chooser)
        self.parameters = dict(model.named_parameters())
        self._slots = [
            (module, name, parameter, f"{path}.{name}".lstrip("."))
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]

    def trace(self, example: Call) -> Trace:
        return self._fitted.trace(self.model, *self.inputs.cast(self.model, example.args, example.kwargs))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._as_pass(self._fitted.call, function, args, kwargs)

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if not Call(method, args, kwargs).tensors:  # Housekeeping, which one rank may do alone.
            return self._fitted.method(method, args, kwargs)
        return self._as_pass(self._fitted.method, method, args, kwargs)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._fitted.plan(function, *self._started(function, args, kwargs))

    def attribute(self, wrapper: Any, name: str) -> Any:
        if name in _CONVERSIONS:
            return partial(self._convert, wrapper, name)
        return self.device.plan if name == "offload_plan" else None

    def remake(self) -> NoReturn:
        self.engine.__reduce__()

    def _as_pass(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if self._fitted.is_bypassed:
            return function(*args, **kwargs)
        first = node_number()
        with self.engine.forward_pass((getattr(function, "__name__", "forward"), torch.is_grad_enabled())):
            result = run(function, *self._started(function, args, kwargs))
            graph = self.device.end_call()
        outputs = Call(function, [result], {}).tensors if torch.is_grad_enabled() else []
        outputs = [each for each in outputs if each.grad_fn is not None]
        for node in {each.grad_fn for each in outputs}:
            node.register_prehook(partial(_begin_backward, self.engine, graph))  # type: ignore[union-attr]
        if self.engine.scale.is_dynamic:
            scaling.mark_outputs(outputs, range(first, node_number()))
        return result

    def _started(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = self.inputs.cast(function, args, kwargs)
        self.device.start_call(self.bytes_of(function, args, kwargs))
        return args, kwargs

    def bytes_of(self, function: Any, args: Any, kwargs: Any) -> int:
        here = (each for each in Call(function, args, kwargs).tensors if each.device == self._device)
        return sum(hardware(self._device).in_blocks(each.numel() * each.itemsize) for each in here)

    def check_weights(self) -> None:
        for module, name, parameter, path in self._slots:
            if parameters_of(module).get(name) is not parameter:
                raise SnugfitError(
                    f"{path!r} was replaced after the model was offloaded, as by .to() or "
                    "load_state_dict(assign=True), and would no longer be trained. Write into it with copy_."
                )

    def _convert(self, wrapper: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Only a conversion that changes nothing is allowed, such as a trainer's `.to(device)`."""
        first = next(iter(self.parameters.values()))
        probe = nn.ParameterList([torch.empty(0, dtype=first.dtype, device=self._device)])
        changed = getattr(probe.requires_grad_(False), name)(*args, **kwargs)[0]
        if name == "to_empty" or (changed.dtype, changed.device) != (first.dtype, self._device):
            raise SnugfitError(
                f"An offloaded model keeps its device and dtype: .{name}() is refused. Use state_dict()."
            )
        return wrapper


def _begin_backward(engine: Engine, graph: LiveGraph, gradients: object) -> None:
    """Seen here, at the outputs: a reentrant checkpoint's own backward pass ends before this one does."""
    graph.nbytes = 0
    engine.notice_pass()


def give_plain_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook. Tied weights share one copy, as libraries that save them expect."""
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        if isinstance(entry, OffloadedTensor) and not isinstance(entry, OffloadedParameter):
            state[prefix + name] = entry._handle.copy_for(state)


def runtime_of(model: Any) -> OffloadRuntime:
    if not isinstance(runtime := unwrapped(model)[1], OffloadRuntime):
        raise TypeError(f"model must be one that snugfit.offload returned, but got {type(model).__name__}.")
    return runtime
