"""Records a call of a custom `Function` as one node, with its forward inside it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.calls import MODULE_CALLS, Sealed, ThreadPatch
from snugfit.internal.graphs import CustomFunction, NodeInfo, named
from snugfit.internal.operators import freeze, instances, substitute
from snugfit.internal.sizes import from_torch
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.dependencies import Dependencies
from snugfit_fx_tracing._record.contexts import (
    differentiable_results,
    is_more_than_values,
    leaving,
    pending_backward,
    traced_as,
)
from snugfit_fx_tracing._record.functions import Application, Context, with_holes
from snugfit_fx_tracing._record.launches import noting_launches
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.spans import extract, since
from snugfit_fx_tracing._record.statements import real_autograd, statement
from snugfit_fx_tracing._record.tensors import first_obstacle, first_subclass, metadata_of
from snugfit_fx_tracing._references import hides_a_symbol, refers_to_the_call
from snugfit_fx_tracing._replay.effects import Undo
from snugfit_fx_tracing._traced import NeedsValues, Storage, Untraceable, drop_disguises, standing_for


def begin_function(recorder: Recorder, undo: ExitStack, original: Any, context: Any) -> None:
    """With no gradient at stake a `Function` is its forward. Otherwise it is one node, with that inside."""
    cls = private.function_of(context)
    traced = traced_as(cls)
    if (not torch.is_grad_enabled() and traced is cls) or private.only_saves_inputs(cls):
        return
    is_at_stake = torch.is_grad_enabled()
    once = undo.enter_context(ExitStack())

    def forward(original: Any, *args: Any, **kwargs: Any) -> Any:
        once.close()
        given = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
        original = original if traced is cls else traced.forward
        if not (is_at_stake and any(tensor.requires_grad for tensor in instances(given, torch.Tensor))):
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
    cls = private.function_of(context)
    wanted = tuple(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    autocast = {d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)}
    blanks, tensors = with_holes(
        args,
        lambda x: private.has_own_code(x) and not x.requires_grad and is_more_than_values(recorder, x),
    )
    apply = Application(cls, blanks, kwargs := from_torch(kwargs), wanted, autocast)
    if hides_a_symbol((blanks, kwargs), recorder.name_of):
        recorder.step_aside(f"the autograd Function {cls.__name__} is given an object that holds a size")
    if reason := first_obstacle(tensors) or first_subclass(tensors):
        return _run_at_once(recorder, apply, tensors, f"cannot be traced, as {reason}")
    before = {recorder.node_of(tensor) for tensor in tensors}
    last, asked = next(iter(reversed(recorder.graph.nodes))), len(recorder.guards)
    # A plan may run the forward itself, and so learn nothing.
    guesses, recorder.guesses, left = recorder.guesses, None, Context(wanted)
    try:
        if refers_to_the_call((apply.args, kwargs), recorder.name_of, collects=False):
            raise NeedsValues("refers to a tensor that is not among its arguments")
        forward = partial(leaving, left, context, forward, args)
        result = (
            forward() if issubclass(cls, Sealed) else _traced_alone(recorder, forward, [cls, args, kwargs])
        )
    except Untraceable:
        raise
    except NeedsValues as stop:
        del recorder.guards[asked:], left, forward
        _forget(recorder, context, since(last))
        return _run_at_once(recorder, apply, tensors, stop.reason)
    finally:
        recorder.guesses = guesses
    outputs, inner = list(instances(result, torch.Tensor)), since(last)
    body = extract(inner, [recorder.node_of(tensor) for tensor in outputs])
    call = named(lambda *given: tuple(instances(apply(*given), torch.Tensor)), cls.__name__)
    # What the forward made and has not let go of, it has saved.
    held = map(recorder.record_of, recorder.alive.values()) if inner and not issubclass(cls, Sealed) else ()
    saved = {each.memory.owner for each in held if each.memory}.intersection(inner)
    saved -= {recorder.locate(each)[1].owner for each in outputs}
    node = statement(recorder, "function", call, tuple(tensors))
    info, key = RecordInfo(node), freeze((cls, apply.args, kwargs, wanted, autocast))
    info.grad_enabled, info.tensor_meta = True, tuple(map(metadata_of, outputs))
    differentiable = differentiable_results(result, vars(left).pop("non_differentiable", ()))
    dirty = vars(left).pop("dirty_tensors", ())
    marked = [at for at, tensor in enumerate(tensors) if any(tensor is each for each in dirty)]
    info.function = CustomFunction(
        apply, body, {each.name for each in saved}, key, differentiable.values(), marked
    )
    if not issubclass(cls, Sealed):  # Its owner says what its backward pass does.
        info.pending = pending_backward(recorder, apply, left, tensors, result, differentiable, inner)
    if recorder.has_autograd:
        if traced_as(cls) is not cls:
            raise NeedsValues(f"a call that takes a gradient has the autograd Function {cls.__name__}")
        return _with_history(recorder, node, inner, result)
    for memory in {recorder.locate(tensor)[1] for tensor in tensors}:
        memory.writes[:] = [node if each in inner else each for each in memory.writes]
    for erased in reversed(inner):
        recorder.graph.erase_node(erased)
    # Autograd takes a traced tensor for a leaf, and would refuse the write.
    context.dirty_tensors = ()

    def output(at: int, tensor: torch.Tensor) -> torch.Tensor:
        metadata, (source, memory) = metadata_of(tensor), recorder.locate(tensor)
        item = recorder.item_of(node, at, metadata)
        if any(tensor is each for each in dirty):  # As after any write, it stays the node that it was.
            return recorder.wrap(source, metadata, memory, requires_grad=False)
        shared = source in before or memory.owner not in inner
        memory = memory if shared else Storage(item, external=False)
        made = recorder.wrap(item, metadata, memory, requires_grad=False)  # `apply` sets that.
        if at not in differentiable.values():
            context.non_differentiable = (*(context.non_differentiable or ()), made)
        return made

    result = _with_each(result, output)
    _disown(recorder, inner)  # The context holds what was saved, and a later gap must not ask for that.
    return result


def _with_each(result: Any, make: Callable[[int, torch.Tensor], torch.Tensor]) -> Any:
    """To autograd, a tensor that is returned twice is the later result."""
    last = {id(each): (at, each) for at, each in enumerate(instances(result, torch.Tensor))}
    made = {key: make(*pair) for key, pair in last.items()}
    return substitute(result, torch.Tensor, lambda each: made[id(each)])


def _with_history(recorder: Recorder, node: fx.Node, inner: Sequence[fx.Node], result: Any) -> Any:
    """The call may run the backward itself, so the forward's operators stay, for what they have saved."""
    own = set(inner)
    writes = (recorder.locate(each)[1].writes for each in recorder.inputs.values())
    outside = (RecordInfo(each).storage_writes for each in node.all_input_nodes)
    if any(NodeInfo(x).draws or NodeInfo(x).statement for x in inner) or not all(
        map(own.isdisjoint, (*writes, *outside))
    ):
        raise NeedsValues("a call that takes a gradient has an autograd Function that draws or writes")

    def output(at: int, tensor: torch.Tensor) -> torch.Tensor:
        metadata, (source, memory) = metadata_of(tensor), recorder.locate(tensor)
        item = recorder.item_of(node, at, metadata)
        memory = Storage(item, external=False) if memory.owner in own else memory
        if source not in own:
            return recorder.wrap(item, metadata, memory, requires_grad=False)
        # Autograd tells a saved result from any other saved tensor by its identity.
        traced, RecordInfo(item).storage_writes = recorder.record_of(tensor), memory.writes
        traced.node, traced.memory = item, memory
        return tensor

    return _with_each(result, output)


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
        with ThreadPatch(recorder, "interrupt").handled_by(stop), noting_launches(recorder):
            result = forward()
    finally:
        with recorder.outside():
            undoing.close()
    if undo.changes or undo.printed or undo.random_after or undo.gap:
        raise NeedsValues("changes Python state")
    if reason := first_obstacle(made := [*instances(result, torch.Tensor)]) or first_subclass(made):
        raise NeedsValues(f"cannot be traced, as {reason}")
    inner = since(last)
    read = {each for node in inner for each in node.all_input_nodes}
    read.update(map(recorder.node_of, instances(result, torch.Tensor)))
    given = (each for each in instances(roots, torch.Tensor) if not private.has_own_code(each))
    read.difference_update(inner, map(recorder.node_of, given))
    new = list(recorder.inputs.items())[first:]
    read.difference_update(node for node, tensor in new if recorder.name_of(tensor) is None)  # Constants.
    others = [node for node in read if not NodeInfo(node).is_parameter]
    is_state = not recorder.runs_as_it_goes and all(NodeInfo(node).state for node in others)
    if (others and not is_state) or any(RecordInfo(node).storage_writes for node in read):
        raise NeedsValues("reads a tensor that is neither an argument nor a weight")
    recorder.read_by_functions += others
    return result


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
        with private.without_torch_function():
            tensor = standing_for(real)
        recorder.alive[id(tensor)] = tensor
        return tensor

    result = recorder.interrupt(f"the autograd Function {apply.cls.__name__} {reason}", run, tensors, {})
    return substitute(result, torch.Tensor, wrapped)
