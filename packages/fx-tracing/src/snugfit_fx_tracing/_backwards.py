"""Traces the backward of each custom `Function` in a graph.

Eager runs that code later than the call, and it may read Python state that has changed by then, such as a
loss's scale. So each has a capture and a guard of its own, which is checked as the backward pass begins.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.graphs import Adjoint, Backward, NodeInfo
from snugfit.internal.layouts import dense_like
from snugfit.internal.operators import freeze
from snugfit.internal.sizes import followed, to_torch
from snugfit.plugin import Call, TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record.functions import BackwardCall
from snugfit_fx_tracing._record.nodes import ContextTensor, Pending, RecordInfo
from snugfit_fx_tracing._record.recorder import Recorder

# A backward that tells absent cotangents from zeros is traced once for each set of them.
_MOST_OPTIONAL = 3
# One whose state has changed this often is left to run its own code, rather than traced at every step.
_MOST_CHANGES = 3
_CHANGES: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_KNOWN: weakref.WeakValueDictionary[Hashable, _Traced] = weakref.WeakValueDictionary()
"""Traces of the same call share these, and so can share a plan."""


class _Traced:
    def __init__(self, call: Call, capture: Any) -> None:
        self._capture, self.cls = capture, call.function.cls  # type: ignore[attr-defined]
        self.graph: fx.Graph | None = None if capture.gap else capture.graph
        self.gradients: Sequence[int | None] = () if capture.gap else capture.result_places()
        self.reachable = list(map(id, capture.state_tensors() or ()))
        found, first = (
            capture.placeholders(call)[len(call.tensors) :],
            len(call.tensors) + len(self.reachable),
        )
        self.state = [tensor for _, _, tensor in found]
        """What its placeholders stand for, after the operands."""
        self.constants = {id(tensor) for _, at, tensor in found if at >= first}
        self.constant_bytes: int = capture.constant_bytes
        infos = map(NodeInfo, capture.graph.nodes)
        self.is_pure = capture.is_replayable and not capture.guards
        self.is_pure &= not any(each.draws or each.statement or each.is_made_a_leaf for each in infos)
        self._has_been_stale = False
        NodeInfo(capture.graph.output_node()).forward_only = True

    def is_current(self) -> bool:
        with torch.no_grad(), private.without_autocast():  # As it was traced.
            now = self._capture.state_tensors()
        self._has_been_stale |= now is None or list(map(id, now)) != self.reachable
        return not self._has_been_stale


class Backwards:
    """Gives the `Function`s of a graph their `backward`. `capture` traces a call of meta tensors."""

    def __init__(self, recorder: Recorder, device: torch.device, capture: Callable[[Call], Any]) -> None:
        self._guarded: dict[_Traced, None] = {}
        trace = partial(_trace, {}, recorder, device, capture)
        for node in list(recorder.graph.nodes):
            info = RecordInfo(node)
            if (pending := info.pending) and info.function:
                call, saved = pending.shared
                traced = [trace(call, saved, each) for each in _cases(pending)]
                if any(each and not pending.weights.isdisjoint(each.reachable) for each in traced):
                    call, saved = pending.own
                    traced = [trace(call, saved, each) for each in _cases(pending)]
                backward = self._backward(node, pending, saved, traced, recorder)
                info.function, info.pending = replace(info.function, backward=backward), None
        recorder.constant_bytes += sum(each.constant_bytes for each in self._guarded)

    def are_current(self) -> bool:
        stale = {each.cls for each in self._guarded if not each.is_current()}
        _CHANGES.update({cls: _CHANGES.get(cls, 0) + 1 for cls in stale})
        return not stale

    def _backward(
        self,
        node: Any,
        pending: Pending,
        saved: Sequence[ContextTensor],
        traced: Sequence[Any],
        recorder: Recorder,
    ) -> Backward | None:
        if traced[0] is None or traced[0].graph is None:
            return None
        call, function = pending.shared[0], NodeInfo(node).function
        # What the forward did not read may be written into before the backward pass.
        read = {each.target for each in function.body.find_nodes(op="placeholder")}  # type: ignore[union-attr]
        read.update(each.name for each in node.all_input_nodes)
        known = {id(tensor) for each, tensor in recorder.inputs.items() if each.name in read}
        is_pure = pending.is_plain and _CHANGES.get(call.cls, 0) < _MOST_CHANGES
        is_pure &= call.wants_zeros or len(pending.differentiable) <= _MOST_OPTIONAL
        is_pure &= all(x and x.is_pure and x.constants | known >= set(map(id, x.state)) for x in traced)
        if not is_pure:
            return Backward([Adjoint(traced[0].graph, (), traced[0].gradients)], is_pure=False)
        self._guarded.update(dict.fromkeys(traced))
        adjoints = []
        for each, present in zip(traced, _cases(pending), strict=True):
            operands: list[str | int] = list(dict.fromkeys(name for name, _, _ in saved))
            operands += map(pending.differentiable.__getitem__, present)
            operands += (recorder.node_of(tensor).name for tensor in each.state)
            adjoints.append(Adjoint(each.graph, operands, each.gradients))
        return Backward(adjoints, is_current=lambda: all(each.is_current() for each in traced))


def _trace(
    made: dict[Hashable, _Traced | None],
    recorder: Recorder,
    device: torch.device,
    capture: Callable[[Call], Any],
    backward: BackwardCall,
    saved: Sequence[ContextTensor],
    present: tuple[int, ...],
) -> _Traced | None:
    function, names = replace(backward, present=present), [each.name for each in saved]
    cotangents = [dense_like(value) for at, value in enumerate(function.results) if value and at in present]
    if any(value.device != device for value in (*(each.value for each in saved), *cotangents)):
        return None
    given = [(names.index(name), *rest) for name, *rest in saved]
    shared = [id(each) for each in function.others.values() if recorder.name_of(each) is not None]
    with torch.no_grad(), private.without_autocast(), warnings.catch_warnings(), suppress(SnugfitError):
        warnings.simplefilter("ignore")
        if (key := freeze((function.key, given, shared, Call(function, (), {}).key))) not in made:
            made[key], known = None, None if followed() else _KNOWN.get(key)
            if known is None or not known.is_current():
                stand_ins = {name: _on_meta(value, flag) for name, value, flag in saved}
                args = [*map(stand_ins.__getitem__, names), *(_on_meta(each, False) for each in cotangents)]
                known = _Traced(call := Call(function, args, {}), capture(call))
                _KNOWN.update(() if followed() else [(key, known)])
            made[key] = known
        return made[key]
    return None


def _cases(pending: Pending) -> list[tuple[int, ...]]:
    """The sets of results that may have a cotangent, as far as the backward can tell them apart."""
    places = tuple(pending.differentiable)
    if pending.shared[0].wants_zeros or len(places) > _MOST_OPTIONAL or not places:
        return [places]
    return [each for count in range(len(places), 0, -1) for each in combinations(places, count)]


def _on_meta(value: TensorMetadata, requires_grad: bool) -> torch.Tensor:
    shape, stride, dtype, _ = to_torch(value)
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta", requires_grad=requires_grad)
