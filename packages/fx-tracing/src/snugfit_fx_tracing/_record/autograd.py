"""Keeps what operators alone do not say about gradients: grad mode, custom `Function`s and hooks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils.hooks import BackwardHook

from snugfit.internal.calls import ACTIVITY, Sealed
from snugfit.internal.effects import is_differentiable
from snugfit.internal.graphs import NodeInfo, named
from snugfit.internal.operators import substitute
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.checkpoints import tracing_checkpoints
from snugfit_fx_tracing._record.function_nodes import begin_function
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.statements import INPUT_HOOKS, OUTPUT_HOOKS, statement
from snugfit_fx_tracing._record.tensors import metadata_of
from snugfit_fx_tracing._references import hides_a_symbol, refers_to_the_call


@contextmanager
def recording_autograd(recorder: Recorder) -> Iterator[None]:
    hooks = _ModuleHooks(recorder)
    with (
        ExitStack() as undo,
        private.FUNCTION_CONTEXTS.handled_by(partial(begin_function, recorder, undo)),
        INPUT_HOOKS.handled_by(partial(hooks.attach, hook_module_inputs)),
        OUTPUT_HOOKS.handled_by(partial(hooks.attach, hook_module_outputs)),
        tracing_checkpoints(recorder),
    ):
        yield


def hook_module_inputs(hook: BackwardHook, *tensors: Any) -> Any:
    return hook.setup_input_hook(tensors)


def hook_module_outputs(hook: BackwardHook, *tensors: Any) -> Any:
    return hook.setup_output_hook(tensors)


class _ModuleHooks:
    """A module's full backward hooks: one node makes their state for a call, and two attach it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made: dict[BackwardHook, fx.Node] = {}

    def attach(self, target: Any, original: Any, hook: BackwardHook, values: Any) -> Any:
        if not torch.is_grad_enabled():
            return values
        if self._recorder.has_autograd:
            self._recorder.interrupt(
                "a call that takes a gradient also has a backward hook", original, (), {}
            )
        recorder, items = self._recorder, values if isinstance(values, tuple) else (values,)
        if hook not in self._made:
            make = partial(BackwardHook, hook.module, hook.user_hooks, hook.user_pre_hooks)
            self._made[hook] = statement(recorder, "module hook", named(make, "backward_hooks"), ())
        tensors = tuple(item if isinstance(item, torch.Tensor) else None for item in items)
        node = statement(recorder, "module hook", target, (self._made[hook], *tensors))
        info = NodeInfo(node)
        info.tensor_meta, info.passes_through = substitute(tensors, torch.Tensor, metadata_of), 1
        results = list(items)
        for at, tensor in enumerate(tensors):
            if tensor is not None:
                metadata, memory = metadata_of(tensor), recorder.locate(tensor)[1]
                item = recorder.item_of(node, at, metadata)
                results[at] = recorder.wrap(item, metadata, memory, tensor.requires_grad)
        if not isinstance(values, tuple):
            return results[0]
        return tuple(results) if type(values) is tuple else type(values)(*results)


def record_tensor_hook(recorder: Recorder, tensor: torch.Tensor, hook: Any) -> Any:
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    # A graph would keep this call's hook for all later calls. A call that runs in parts makes its own.
    if not recorder.runs_as_it_goes and refers_to_the_call(hook, recorder.name_of, collects=True):
        recorder.interrupt("a tensor hook refers to this call's own data", hook, (), {})
    if hides_a_symbol(hook, recorder.name_of):
        recorder.step_aside("a tensor hook holds a size")
    handle = _HookHandle(recorder, _Hook(hook))
    statement(recorder, "hook", named(partial(_Hook.register, handle.hook), "register_hook"), (tensor,))
    recorder.hook_handles.add(handle)
    return handle


class _Hook:
    def __init__(self, function: Any) -> None:
        self.function, self.registered = function, None

    def register(self, real: torch.Tensor) -> None:
        if self.function is not None:
            self.registered = real.register_hook(self)

    def __call__(self, gradient: torch.Tensor) -> Any:
        return None if self.function is None else self.function(gradient)


class _HookHandle(Sealed):
    """It belongs to one call, so a call that uses or keeps it runs in parts."""

    def __init__(self, recorder: Recorder, hook: _Hook) -> None:
        self.hook, self._recorder = hook, None if recorder.runs_as_it_goes else weakref.ref(recorder)

    def remove(self) -> None:
        if self._recorder and (recorder := self._recorder()) and ACTIVITY.tracing:
            recorder.interrupt("a tensor hook is removed", self.remove, (), {})
        self.hook.function = None
        if self.hook.registered is not None:
            self.hook.registered.remove()

    def __enter__(self) -> _HookHandle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def record_retain_grad(recorder: Recorder, tensor: torch.Tensor) -> None:
    statement(recorder, "retain_grad", named(torch.Tensor.retain_grad, "retain_grad"), (tensor,))


def record_requires_grad(recorder: Recorder, tensor: torch.Tensor, flag: bool) -> None:
    if flag != tensor.requires_grad:
        statement(
            recorder, "requires_grad", named(torch.Tensor.requires_grad_, "requires_grad"), (tensor, flag)
        )
        tensor.requires_grad = flag


def spell_out_grad_mode(graph: fx.Graph) -> None:
    """Adds the nodes that switch gradients off and on as the model did, where any gradient is at stake."""
    if not is_differentiable(graph):
        return
    saved = None
    for node in list(graph.nodes):
        enabled = NodeInfo(node).grad_enabled
        if node.op == "placeholder" or enabled == (saved is None):
            continue
        with graph.inserting_before(node):
            if saved is None:
                switch = saved = graph.call_function(switch_grad_mode, (False,))
            else:
                switch, saved = graph.call_function(switch_grad_mode, (saved,)), None
        NodeInfo(switch).statement = "grad mode"


def switch_grad_mode(enabled: bool) -> bool:
    """Returns the mode that it replaces."""
    previous = torch.is_grad_enabled()
    torch.set_grad_enabled(enabled)
    return previous
