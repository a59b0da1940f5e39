"""Keeps what operators alone do not say about gradients: grad mode, custom `Function`s and hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import fx
from torch.utils.hooks import BackwardHook

from snugfit.internal.calls import ACTIVITY, MODULE_CALLS, Sealed, ThreadPatch
from snugfit.internal.effects import is_differentiable
from snugfit.internal.graphs import CustomFunction, NodeInfo
from snugfit.internal.operators import freeze, instances, substitute
from snugfit.internal.sizes import from_torch
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.dependencies import Dependencies
from snugfit_fx_tracing._record.checkpoints import real_checkpoints, tracing_checkpoints
from snugfit_fx_tracing._record.functions import Application
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.tensors import first_obstacle, metadata_of
from snugfit_fx_tracing._references import hides_a_symbol, refers_to_the_call
from snugfit_fx_tracing._replay.effects import Undo
from snugfit_fx_tracing._traced import NeedsValues, Storage, Untraceable, drop_disguises

_INPUT_HOOKS = ThreadPatch(BackwardHook, "setup_input_hook")
_OUTPUT_HOOKS = ThreadPatch(BackwardHook, "setup_output_hook")


@contextmanager
def recording_autograd(recorder: Recorder) -> Iterator[None]:
    hooks = _ModuleHooks(recorder)
    with (
        ExitStack() as undo,
        private.FUNCTION_CONTEXTS.handled_by(partial(_begin_function, recorder, undo)),
        _INPUT_HOOKS.handled_by(partial(hooks.attach, hook_module_inputs)),
        _OUTPUT_HOOKS.handled_by(partial(hooks.attach, hook_module_outputs)),
        tracing_checkpoints(recorder),
    ):
        yield


@contextmanager
def real_autograd() -> Iterator[None]:
    with (
        private.FUNCTION_CONTEXTS.handled_by(None),
        _INPUT_HOOKS.handled_by(None),
        _OUTPUT_HOOKS.handled_by(None),
        real_checkpoints(),
    ):
        yield


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """fx calls a node's target by its name, and cannot spell a class or a closure among its arguments."""

    def target(*args: Any) -> Any:
        return function(*args)

    target.__name__ = target.__qualname__ = name
    return target


def _statement(recorder: Recorder, kind: Any, target: Any, args: tuple[Any, ...]) -> fx.Node:
    with private.without_torch_function():
        node = recorder.add_node(target, args, {}, target.__name__)
    info = RecordInfo(node)
    info.statement, info.requires_grad, info.unrepeatable = kind, True, True
    return node


def _begin_function(recorder: Recorder, undo: ExitStack, original: Any, context: Any) -> None:
    """With no gradient at stake a `Function` is its forward. Otherwise it is one node, with that inside."""
    cls = private.function_of(context)
    if not torch.is_grad_enabled() or private.only_saves_inputs(cls):
        return
    once = undo.enter_context(ExitStack())

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        once.close()
        given = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
        if not any(tensor.requires_grad for tensor in instances(given, torch.Tensor)):
            return original(*args, **kwargs)
        return _record_function(recorder, context, partial(original, *args, **kwargs), given, kwargs)

    once.enter_context(ThreadPatch(cls, "forward", static=True).handled_by(forward))


def _record_function(
    recorder: Recorder,
    context: Any,
    forward: Callable[[], Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    cls, tensors = private.function_of(context), list(instances(args, torch.Tensor))
    wanted = tuple(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    autocast = {d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}
    blanks, kwargs = from_torch((substitute(args, torch.Tensor, lambda _: ...), kwargs))
    apply = Application(cls, blanks, kwargs, wanted, autocast)
    if hides_a_symbol((blanks, kwargs), recorder.name_of):
        recorder.step_aside(f"the autograd Function {cls.__name__} is given an object that holds a size")
    if reason := first_obstacle(tensors):
        return _run_at_once(recorder, apply, tensors, f"cannot be traced, as {reason}")
    before = {recorder.node_of(tensor) for tensor in tensors}
    last, graph, asked = next(iter(reversed(recorder.graph.nodes))), recorder.graph, len(recorder.guards)
    guesses, recorder.guesses = (
        recorder.guesses,
        None,
    )  # A plan runs the forward itself, and so learns nothing.
    try:
        if refers_to_the_call((apply.args, kwargs), recorder.name_of, collects=False):
            raise NeedsValues("refers to a tensor that is not among its arguments")
        result = (
            forward() if issubclass(cls, Sealed) else _traced_alone(recorder, forward, [cls, args, kwargs])
        )
    except Untraceable:
        raise
    except NeedsValues as stop:
        del recorder.guards[asked:]
        _forget(recorder, context, _since(last))
        return _run_at_once(recorder, apply, tensors, stop.reason)
    finally:
        recorder.guesses = guesses
    outputs, inner = list(instances(result, torch.Tensor)), _since(last)
    body = _extract(inner, [recorder.node_of(tensor) for tensor in outputs])
    call = named(lambda *given: tuple(instances(apply(*given), torch.Tensor)), cls.__name__)
    # What the forward made and has not let go of, it has saved.
    held = map(recorder.record_of, recorder.alive.values()) if inner and not issubclass(cls, Sealed) else ()
    saved = {each.memory.owner for each in held if each.memory}.intersection(inner)
    saved -= {recorder.locate(each)[1].owner for each in outputs}
    node = _statement(recorder, "function", call, tuple(tensors))
    info, key = NodeInfo(node), freeze((cls, apply.args, kwargs, wanted, autocast))
    info.grad_enabled, info.tensor_meta = True, tuple(map(metadata_of, outputs))
    info.function = CustomFunction(apply, body, {each.name for each in saved}, key)
    for memory in {recorder.locate(tensor)[1] for tensor in tensors}:
        memory.writes[:] = [node if each in inner else each for each in memory.writes]
    for erased in reversed(inner):
        graph.erase_node(erased)
    # Autograd takes a traced tensor for a leaf, and would refuse the write.
    count, dirty, context.dirty_tensors = iter(range(len(outputs))), context.dirty_tensors or (), ()

    def output(tensor: torch.Tensor) -> torch.Tensor:
        metadata, (source, memory) = metadata_of(tensor), recorder.locate(tensor)
        item = recorder.item_of(node, next(count), metadata)
        if any(tensor is each for each in dirty):  # As after any write, it stays the node that it was.
            return recorder.wrap(source, metadata, memory, requires_grad=False)
        shared = source in before or memory.owner not in inner
        memory = memory if shared else Storage(item, external=False)
        return recorder.wrap(item, metadata, memory, requires_grad=False)  # `apply` sets that.

    result = substitute(result, torch.Tensor, output)
    _disown(recorder, inner)  # The context holds what was saved, and a later gap must not ask for that.
    return result


def _traced_alone(recorder: Recorder, forward: Callable[[], Any], roots: Sequence[Any]) -> Any:
    """A plan runs a `Function` itself, later and perhaps twice. Raises `NeedsValues` if that would differ."""
    first = len(recorder.inputs)
    last = next(iter(reversed(recorder.graph.nodes)))

    def stop(original: Any, reason: str, *call: Any) -> None:
        raise NeedsValues(f"needs its tensors' values ({reason})")

    with recorder.outside():
        undo, undoing = Undo(Dependencies(roots).found()[0], ()), ExitStack()
        undoing.enter_context(undo.undone())
    try:
        with ThreadPatch(recorder, "interrupt").handled_by(stop):
            result = forward()
    finally:
        with recorder.outside():
            undoing.close()
    if undo.changes or undo.printed or undo.random_after or undo.gap:
        raise NeedsValues("changes Python state")
    if reason := first_obstacle(instances(result, torch.Tensor)):
        raise NeedsValues(f"cannot be traced, as {reason}")
    inner = _since(last)
    read = {each for node in inner for each in node.all_input_nodes}
    read.update(map(recorder.node_of, instances(result, torch.Tensor)))
    read.difference_update(inner, map(recorder.node_of, instances(roots, torch.Tensor)))
    new = list(recorder.inputs.items())[first:]
    read.difference_update(node for node, tensor in new if recorder.name_of(tensor) is None)  # Constants.
    if any(not NodeInfo(node).is_parameter or RecordInfo(node).storage_writes for node in read):
        raise NeedsValues("reads a tensor that is neither an argument nor a weight")
    return result


def _since(last: fx.Node) -> list[fx.Node]:
    later = takewhile(lambda node: node is not last, reversed(last.graph.nodes))
    return [node for node in later if node.op != "placeholder"][::-1]


def _disown(recorder: Recorder, nodes: Sequence[fx.Node]) -> None:
    """The tensors of nodes that leave the graph."""
    leaving = set(nodes)
    for key, tensor in list(recorder.alive.items()):
        if recorder.record_of(tensor).node in leaving:
            drop_disguises([tensor])
            del recorder.alive[key]


def _forget(recorder: Recorder, context: Any, inner: Sequence[fx.Node]) -> None:
    vars(context).clear()
    context.to_save = context.dirty_tensors = context.non_differentiable = ()
    _disown(recorder, inner)
    for node in recorder.graph.nodes:
        if isinstance(writes := RecordInfo(node).storage_writes, list):
            writes[:] = [each for each in writes if each not in inner]
    for node in reversed(inner):
        recorder.graph.erase_node(node)


def _run_at_once(recorder: Recorder, apply: Application, tensors: Sequence[torch.Tensor], reason: str) -> Any:
    """As a gap. The results are wrapped, or the `apply` that is under way would replace their history."""

    def run(*real: torch.Tensor) -> Any:
        with torch.enable_grad(), MODULE_CALLS.handled_by(None), real_autograd():
            return apply(*real)

    def wrapped(real: torch.Tensor) -> torch.Tensor:
        node, memory = recorder.locate(real)
        tensor = recorder.wrap(node, NodeInfo(node).tensor_meta, memory, requires_grad=False)
        recorder.record_of(tensor).settle(real)
        if private.has_own_dispatch(real):
            tensor.__class__, tensor.__dict__ = type(real), vars(real)
        return tensor

    result = recorder.interrupt(f"the autograd Function {apply.cls.__name__} {reason}", run, tensors, {})
    return substitute(result, torch.Tensor, wrapped)


def _extract(nodes: list[fx.Node], outputs: list[fx.Node]) -> fx.Graph:
    body, copies = fx.Graph(), {}
    inside = set(nodes)
    for source in dict.fromkeys([*(each for node in nodes for each in node.all_input_nodes), *outputs]):
        if source not in inside:
            copies[source] = body.placeholder(source.name)
            NodeInfo(copies[source]).tensor_meta = NodeInfo(source).tensor_meta
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
        NodeInfo(copies[node]).requires_grad = False
    body.output(tuple(copies[node] for node in outputs))
    return body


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
        recorder, items = self._recorder, values if isinstance(values, tuple) else (values,)
        if hook not in self._made:
            make = partial(BackwardHook, hook.module, hook.user_hooks, hook.user_pre_hooks)
            self._made[hook] = _statement(recorder, "module hook", named(make, "backward_hooks"), ())
        tensors = tuple(item if isinstance(item, torch.Tensor) else None for item in items)
        node = _statement(recorder, "module hook", target, (self._made[hook], *tensors))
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
    _statement(recorder, "hook", named(partial(_Hook.register, handle.hook), "register_hook"), (tensor,))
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
    _statement(recorder, "retain_grad", named(torch.Tensor.retain_grad, "retain_grad"), (tensor,))


def record_requires_grad(recorder: Recorder, tensor: torch.Tensor, flag: bool) -> None:
    if flag != tensor.requires_grad:
        _statement(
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
