"""What the forward of a custom `Function` leaves in its context, kept so that its backward can be traced."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.operators import instances
from snugfit.internal.plugins import manager
from snugfit.plugin import Call
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.frames import unwatched
from snugfit_fx_tracing._record.functions import Application, BackwardCall, Boxed, Context, with_holes
from snugfit_fx_tracing._record.nodes import ContextTensor, Pending
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.tensors import first_obstacle, first_subclass, metadata_of
from snugfit_fx_tracing._references import hides_a_symbol, refers_to_the_call
from snugfit_fx_tracing._traced import traced_of


def traced_as(cls: Any) -> Any:
    with unwatched():
        found = manager().hook.snugfit_traced_function(function=cls) or cls
    plain = torch.autograd.Function.setup_context
    is_function = isinstance(found, type) and issubclass(found, torch.autograd.Function)
    if not is_function or (found.setup_context is plain) != (cls.setup_context is plain):
        raise SnugfitError(
            f"A plugin's snugfit_traced_function answered {found!r} for {cls.__name__}. It must return None, "
            "or an autograd Function whose forward takes the same arguments."
        )
    return found


def is_more_than_values(recorder: Recorder, tensor: torch.Tensor) -> bool:
    """A weight with attributes, as a quantised one has. A guard sees if another takes its place."""
    is_state = not traced_of(tensor) and recorder.name_of(tensor) is not None
    return is_state and bool(vars(tensor)) and not recorder.runs_as_it_goes


def leaving(left: Context, context: Any, forward: Callable[[], Any], args: tuple[Any, ...]) -> Any:
    """Runs the forward, and gives `left` what it leaves for the backward."""
    # A context does not tell what this was set to.
    context.set_materialize_grads = left.set_materialize_grads
    try:
        result = forward()
    finally:
        del context.set_materialize_grads
    context.set_materialize_grads(vars(left).get("materialize_grads", True))
    cls = traced_as(private.function_of(context))
    if cls.setup_context is not torch.autograd.Function.setup_context:
        cls.setup_context(left, args, result)
        return result
    vars(left).update(vars(context), saved_tensors=context.to_save or ())
    left.mark_dirty(*context.dirty_tensors or ())
    left.mark_non_differentiable(*context.non_differentiable or ())
    return result


def differentiable_results(result: Any, excluded: Sequence[torch.Tensor]) -> dict[int, int]:
    """From the place of each result that gets a gradient, to its number among the tensors."""
    items, found, count = result if isinstance(result, tuple) else (result,), {}, 0
    for at, each in enumerate(items):
        is_inexact = isinstance(each, torch.Tensor) and (each.is_floating_point() or each.is_complex())
        if is_inexact and not any(each is other for other in excluded):
            found[at] = count
        count += len(list(instances(each, torch.Tensor)))
    return found


def pending_backward(
    recorder: Recorder,
    apply: Application,
    left: Context,
    tensors: Sequence[torch.Tensor],
    result: Any,
    differentiable: dict[int, int],
    inner: Sequence[fx.Node],
) -> Pending | None:
    """What it takes to trace the backward, once the call has been."""
    wants_zeros, attributes = vars(left).pop("materialize_grads", True), vars(left)
    holding = {
        name: each
        for name, each in attributes.items()
        if (isinstance(each, torch.Tensor) or recorder.name_of(each) is None)
        and (any(True for _ in instances(each, torch.Tensor)) or hides_a_symbol(each, recorder.name_of))
    }
    boxes = {
        name: each
        for name, each in attributes.items()
        if refers_to_the_call(
            with_holes(each, lambda _: False)[0] if name in holding else each,
            recorder.name_of,
            collects=False,
        )
    }
    holding = {name: each for name, each in holding.items() if name not in boxes}
    others = {name: each for name, each in attributes.items() if name not in holding and name not in boxes}
    with recorder.outside():
        boxed = Boxed(in_boxes := Call(id, (), boxes))
    if in_boxes._foreign or hides_a_symbol(boxes, recorder.name_of):
        return None
    items = result if isinstance(result, tuple) else (result,)
    results = tuple(metadata_of(each) if isinstance(each, torch.Tensor) else None for each in items)
    inputs = tuple(zip(apply.slots, map(metadata_of, tensors), strict=True))
    returned = {id(items[at]) for at in differentiable}

    def with_operands(stays: Callable[[torch.Tensor], bool]) -> tuple[BackwardCall, list[ContextTensor]]:
        blanks, saved = with_holes(holding, stays)
        saved += in_boxes.tensors
        call = BackwardCall(
            traced_as(apply.cls), apply.wanted, blanks, boxed, others, results, inputs, wants_zeros
        )
        flags = (each.requires_grad or id(each) in returned for each in saved)
        nodes = (recorder.node_of(each).name for each in saved)
        return call, list(map(ContextTensor, nodes, map(metadata_of, saved), flags))

    blanks, saved = with_holes(holding, partial(is_more_than_values, recorder))
    saved += in_boxes.tensors
    if first_obstacle(saved) or first_subclass(saved) or hides_a_symbol(blanks, recorder.name_of):
        return None
    is_plain = not (
        any(NodeInfo(x).grad_enabled or NodeInfo(x).statement or NodeInfo(x).draws for x in inner)
        or any(any(NodeInfo(recorder.node_of(each)).lazy_bits) for each in saved)
        or any(traced_of(each) and vars(each) for each in saved)
        # No guard sees a change in the original of what was copied.
        or any(recorder.name_of(each) is not None for each in in_boxes._containers)
    )
    weights = {id(each) for each in saved if not traced_of(each) and recorder.name_of(each) is not None}
    shared = with_operands(partial(is_more_than_values, recorder))
    own = with_operands(lambda each: id(each) in weights or is_more_than_values(recorder, each))
    return Pending(shared, own, weights, differentiable, is_plain)
