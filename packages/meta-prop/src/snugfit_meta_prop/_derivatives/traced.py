"""The derivative of any operator, read from what autograd does on the meta device."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import is_foreign, is_random, written_arguments
from snugfit.internal.graphs import Emitter, NodeInfo
from snugfit.internal.layouts import has_strides, is_dense
from snugfit.internal.operators import infer, instances, operators, saved_by_autograd, substitute
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop import _torch_private as private
from snugfit_meta_prop._derivatives.recording import Recording, recorded
from snugfit_meta_prop._derivatives.spellings import filled, laid_out_like
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site

aten = torch.ops.aten

# Each device has its own kernel for these, which draws, saves or returns what the meta device does not.
_BY_DEVICE = set(
    operators(
        "lstm gru rnn_tanh rnn_relu mkldnn_rnn_layer _cudnn_rnn scaled_dot_product_attention ctc_loss "
        "_ctc_loss _cudnn_ctc_loss embedding_bag _embedding_bag _embedding_bag_forward_only"
    )
)
_VIEWS = (aten.reshape.default, aten.permute.default, aten.expand.default)


def traced(site: Site) -> Linearised | None:
    call, emit = site.call, site.emit
    whole = recorded(call, site.wanted, None) if _is_traceable(call) else None
    if whole is None:
        return None
    output = infer(call).output
    layouts = list(instances(output, TensorMetadata))
    if not all(map(_can_match, map(emit.value, whole.results), layouts)):
        return None
    copies = dict(zip(whole.inputs, site.inputs, strict=True))
    _replay(site, whole, whole.forward, copies)
    if site.form is not Form.EAGER and _stays_whole(call, whole):
        results = list(instances(site.forward(), fx.Node))
        copies.update((a, b) for a, b in zip(whole.results, results, strict=True) if a not in whole.inputs)
    else:
        results = [
            laid_out_like(emit, copies[each], like) for each, like in zip(whole.results, layouts, strict=True)
        ]

    def pull_back(cotangents: Gradients) -> Gradients:
        if not isinstance(output, TensorMetadata):  # A backward operator leaves out what is not asked for.
            cotangents = [each for each, value in zip(cotangents, output, strict=True) if value is not None]
        given = [
            each if cotangent_input else None
            for each, cotangent_input in zip(cotangents, whole.cotangent_inputs, strict=True)
        ]
        # Formulas skip absent cotangents, and copy those whose strides a kernel cannot take.
        own = recorded(call, site.wanted, tuple(emit.value(each) if each else None for each in given))
        if own is None:
            own = whole
            given = [
                cotangent_input and _dense(emit, each, cotangent_input)
                for each, cotangent_input in zip(given, own.cotangent_inputs, strict=True)
            ]
        pairs = zip([*own.inputs, *own.forward], [*whole.inputs, *whole.forward], strict=True)
        known = {ours: copies[theirs] for ours, theirs in pairs}
        if site.form is not Form.EAGER and _looks_for_its_result(call, own):
            _replay(site, own, own.forward, known)
        known.update(
            (cotangent_input, each)
            for cotangent_input, each in zip(own.cotangent_inputs, given, strict=True)
            if cotangent_input and each
        )
        _replay(site, own, own.backward, known)
        return [
            each and _moved(emit, known[each], like.device)
            for each, like in zip(own.gradients, call.inputs, strict=True)
        ]

    supply = iter(results)
    result = substitute(output, TensorMetadata, lambda _: next(supply))
    kept = saved_by_autograd(call, site.wanted) if site.form is Form.EAGER else None
    saved = [each for at, each in enumerate(site.inputs) if kept and at in kept.inputs]
    return Linearised(tuple(result) if isinstance(result, list) else result, pull_back, saved)


def gives_views(call: OpCall) -> bool:
    """It returns a list of views, as `meshgrid` does. A plan follows only those that are taken singly."""
    found = infer(call)
    return not isinstance(found.output, TensorMetadata) and any(each is not None for each in found.aliases)


def _is_traceable(call: OpCall) -> bool:
    if is_foreign(call.op) or call.op in _BY_DEVICE or written_arguments(call.op, call.args, call.kwargs):
        return False
    named = call.named()
    if named.get("sparse") or named.get("sparse_grad") or named.get("generator") is not None:
        return False
    fused = call.op is aten.dropout.default and call.inputs[0].device.type != "cpu"
    return not (fused and named["train"] and 0 < named["p"] < 1)


def _stays_whole(call: OpCall, recording: Recording) -> bool:
    """A composite has better rules than its parts. It will do if the backward pass reads none of them."""
    if not private.is_composite(call.op) or is_random(call.op, call.args, call.kwargs):
        return False
    if gives_views(call):
        return False

    def is_outer(node: fx.Node) -> bool:
        if node in recording.results or node in recording.inputs:
            return True
        return node.target in _VIEWS and node.args[0] not in recording.results and is_outer(node.args[0])  # type: ignore[arg-type]

    backward = set(recording.backward)
    is_random_call = any(
        is_random(n.target, n.args, n.kwargs) for n in recording.forward if hasattr(n.target, "tags")
    )
    return not is_random_call and all(
        is_outer(node) for node in recording.forward if backward & set(node.users)
    )


def _looks_for_its_result(call: OpCall, recording: Recording) -> bool:
    """As a maximum's formula does, to find where it came from. The result must then be taken anew.

    An input that a plan makes again, in other pieces, is rounded otherwise, and nothing in it would be equal.
    """
    compares = any(node.target is aten.eq.Tensor for node in recording.backward)
    return (compares or call.named().get("p") == math.inf) and not is_random(call.op, call.args, call.kwargs)


def _replay(site: Site, recording: Recording, steps: Sequence[fx.Node], copies: dict[fx.Node, Any]) -> None:
    for step in steps:
        args, kwargs = substitute((tuple(step.args), dict(step.kwargs)), fx.Node, copies.__getitem__)
        is_item = step.target is operator.getitem
        copies[step] = args[0][args[1]] if is_item else site.emit(step.target, *args, **kwargs)
    if site.form is Form.EAGER:
        _hold(recording, steps, copies)


def _hold(recording: Recording, steps: Sequence[fx.Node], copies: dict[fx.Node, Any]) -> None:
    """Keeps what died during these steps until the operator after which it did. A view may be pruned."""
    latest, names = None, {}
    for step in steps:
        if step.target is not operator.getitem and not getattr(step.target, "is_view", False):
            latest = next(instances(copies[step], fx.Node))
            latest = latest.args[0] if latest.target is operator.getitem else latest
        names[step] = latest and latest.name
    for step in (*recording.forward, *recording.backward):
        if (
            step in copies
            and step in recording.freed_after
            and (name := names.get(recording.freed_after[step]))
        ):
            NodeInfo(copies[step]).held_until = name


def _can_match(found: TensorMetadata, like: TensorMetadata) -> bool:
    alike = found._replace(stride=like.stride) == like
    return alike and (has_strides(found, like.stride) or is_dense(like) or not like.numel)


def _dense(emit: Emitter, cotangent: fx.Node | None, cotangent_input: fx.Node) -> fx.Node:
    like = emit.value(cotangent_input)
    return filled(emit, like, 0) if cotangent is None else laid_out_like(emit, cotangent, like)


def _moved(emit: Emitter, node: fx.Node, device: torch.device) -> fx.Node:
    value = emit.value(node)
    return (
        node
        if value.device == device
        else emit.one(aten._to_copy.default, node, dtype=value.dtype, device=device)
    )
