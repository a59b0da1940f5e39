"""The model that `offload` returns: a window onto the user's, as a fitted model is."""

from __future__ import annotations

import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit._call.call import Call
from snugfit._fit.traces import Trace
from snugfit._fit.wrappers import Core, FittedModule, Options
from snugfit._graph.devices import in_blocks
from snugfit_elixir_chunk._inputs import Inputs
from snugfit_elixir_chunk._room import LiveGraph, Room
from snugfit_elixir_chunk._runtime import scaling
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.tensors import OffloadedParameter, OffloadedTensor
from snugfit_elixir_chunk._torch_private import node_number, parameters_of

_CONVERSIONS = frozenset({"to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type", "to_empty"})


class OffloadedCore(Core):
    engine: Engine
    nodes: list[Any]
    """Those of autograd that divert the gradients."""

    def __init__(
        self, model: nn.Module, options: Options, device: torch.device, casts: dict[torch.dtype, torch.dtype]
    ) -> None:
        self.model, self.room, self._device, self.inputs = model, Room(options), device, Inputs(casts)
        super().__init__(options, self.room)
        self.parameters = dict(model.named_parameters())
        self._slots = [
            (module, name, parameter, f"{path}.{name}".lstrip("."))
            for path, module in model.named_modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        ]

    def trace(self, example: Call) -> Trace:
        args, kwargs = self._prepared(example.args, example.kwargs, self.model)
        return self._fitter.trace(self._call(self.model, args, kwargs))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._as_pass(super().call, function, args, kwargs)

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if not Call(method, args, kwargs).tensors:  # Housekeeping, which one rank may do alone.
            return super().method(method, args, kwargs)
        return self._as_pass(super().method, method, args, kwargs)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return super().plan(function, *self._prepared(args, kwargs, function))

    def _as_pass(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if self._fitter.is_bypassed:
            return function(*args, **kwargs)
        first = node_number()
        with self._forward_pass(function):
            self.room.start_call()
            result = run(function, *self._prepared(args, kwargs, function))
            graph = self.room.end_call()
        outputs = Call(function, [result], {}).tensors if torch.is_grad_enabled() else []
        outputs = [each for each in outputs if each.grad_fn is not None]
        for node in {each.grad_fn for each in outputs}:
            node.register_prehook(partial(_begin_backward, self.engine, graph))  # type: ignore[union-attr]
        if self.engine.scale.is_dynamic:
            scaling.mark_outputs(outputs, range(first, node_number()))
        return result

    def _forward_pass(self, function: Any) -> AbstractContextManager[None]:
        return self.engine.forward_pass((getattr(function, "__name__", "forward"), torch.is_grad_enabled()))

    def _prepared(self, args: Any, kwargs: Any, function: Any) -> tuple[Any, Any]:
        args, kwargs = self.inputs.cast(function, args, kwargs)
        here = (each for each in Call(function, args, kwargs).tensors if each.device == self._device)
        self.room.input_bytes = sum(in_blocks(self._device, each.numel() * each.itemsize) for each in here)
        return args, kwargs

    def check_weights(self) -> None:
        for module, name, parameter, path in self._slots:
            if parameters_of(module).get(name) is not parameter:
                raise SnugfitError(
                    f"{path!r} was replaced after the model was offloaded, as by .to() or "
                    "load_state_dict(assign=True), and would no longer be trained. Write into it with copy_."
                )

    def convert(self, name: str, args: Any, kwargs: Any) -> None:
        """Only a conversion that changes nothing is allowed, such as a trainer's `.to(device)`."""
        first = next(iter(self.parameters.values()))
        probe = nn.ParameterList([torch.empty(0, dtype=first.dtype, device=self._device)])
        changed = getattr(probe.requires_grad_(False), name)(*args, **kwargs)[0]
        if name == "to_empty" or (changed.dtype, changed.device) != (first.dtype, self._device):
            raise SnugfitError(
                f"An offloaded model keeps its device and dtype: .{name}() is refused. Use state_dict()."
            )


def _begin_backward(engine: Engine, graph: LiveGraph, gradients: object) -> None:
    """Seen here, at the outputs: a reentrant checkpoint's own backward pass ends before this one does."""
    graph.nbytes = 0
    engine.notice_pass()


class OffloadedModule(FittedModule):
    __slots__ = ()
    _fitted_core: OffloadedCore

    def __getattribute__(self, name: str) -> Any:
        if name == "offload_plan":
            return self._fitted_core.room.plan
        if name in _CONVERSIONS:
            return lambda *args, **kwargs: self._fitted_core.convert(name, args, kwargs) or self  # type: ignore[func-returns-value]
        return FittedModule.__getattribute__(self, name)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self._fitted_core.engine.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        self._fitted_core.engine.__reduce__()


def give_plain_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook. Tied weights share one copy, as libraries that save them expect."""
    for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        if isinstance(entry, OffloadedTensor) and not isinstance(entry, OffloadedParameter):
            state[prefix + name] = entry._handle.copy_for(state)


def core_of(model: Any) -> OffloadedCore:
    if not issubclass(type(model), OffloadedModule):
        raise TypeError(f"model must be one that snugfit.offload returned, but got {type(model).__name__}.")
    return model._fitted_core  # type: ignore[no-any-return]
