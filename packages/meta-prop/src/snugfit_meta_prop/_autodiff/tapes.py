"""Adds to a joint graph the calls that autograd must differentiate as they run, and says what they cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from snugfit.internal.backends import ATTENTION, attention_in_range
from snugfit.internal.devices import hardware
from snugfit.internal.effects import is_foreign, is_random
from snugfit.internal.graphs import Emitter, NodeInfo, Outcome, aten
from snugfit.internal.layouts import dense_like, span_bytes
from snugfit.internal.operators import infer, instances, substitute
from snugfit.internal.sizes import current_values, followed, in_numbers, resolved
from snugfit.plugin import Cost, OpCall, TensorMetadata
from snugfit_kernels.internal import attention_to_differentiate
from snugfit_meta_prop._autodiff.opaque import (
    Opaque,
    PulledBack,
    Recorded,
    Recording,
    by_autograd,
    on_stand_ins,
    with_copies,
)
from snugfit_meta_prop._autodiff.unmirrored import more_bytes
from snugfit_meta_prop._autodiff.versions import is_inexact
from snugfit_meta_prop._calls.price import pricer
from snugfit_meta_prop._ops.libraries.attention import taped_attention
from snugfit_meta_prop._tables.derivatives import Linearised, Site

T = TypeVar("T")

# A backward pass does the forward's products twice over; attention's also makes the scores again.
_BACKWARD_WORK = 2.5
_RECURRENT = {aten.lstm.input: 2, aten.gru.input: 1, aten.rnn_tanh.input: 1, aten.rnn_relu.input: 1}


class _Figures(NamedTuple):
    work: Cost
    saved_bytes: int
    """What the tape holds besides the call's tensors and results."""
    workspace_bytes: int
    """What the backward takes besides the gradients."""


@dataclass(frozen=True)
class _Taped:
    name: str
    recording: Recording
    results: Sequence[TensorMetadata]
    figures: Callable[[], _Figures]
    """At the present sizes."""
    repeatable: bool = True
    is_random_call: bool = False
    by_users_code: bool = False
    kind: Any = None
    """Equal for calls that cost the same."""


class Tapes:
    def __init__(self, emit: Emitter, device: torch.device, as_eager: bool) -> None:
        self._emit, self._device, self._as_eager, self._price = emit, device, as_eager, pricer()

    def size(self, value: TensorMetadata) -> int:
        is_here = value.device == self._device
        return hardware(self._device).rounded(span_bytes(in_numbers(value))) if is_here else 0

    def _of_operator(self, call: OpCall, wanted: tuple[bool, ...]) -> _Figures:
        call = in_numbers(call)
        work, tensors = self._price(call), instances((call.inputs, infer(call).output), TensorMetadata)
        if call.op is ATTENTION:
            sizes = taped_attention(call, wanted)
            return _Figures(work, *(sum(map(hardware(self._device).rounded, part)) for part in sizes))
        if call.op in _RECURRENT:
            # On the CPU an LSTM saved twice its forward's temporaries, and its backward took a fifth of that.
            saved = work.temporary_bytes * (_RECURRENT[call.op] if self._device.type == "cpu" else 1)
            return _Figures(work, saved, saved // 2 + sum(map(self.size, tensors)))
        # Any temporary may be saved, and have a gradient. Unknown is not zero.
        backward = 2 * work.temporary_bytes + sum(map(self.size, tensors)) + more_bytes(call)
        if call.op is aten.pad.default and call["mode"] == "circular":
            # It copies slices into its result, and the backward of each copy holds three such tensors.
            backward += 2 * self.size(infer(call).output)
        return _Figures(work, work.temporary_bytes, backward)

    def _of_opaque(self, target: Opaque, values: Sequence[Any], results: Sequence[Any]) -> _Figures:
        work, inner, saved, backward = target.inside()
        copies = (self._price(OpCall(aten.clone.default, (each,))) for each in in_numbers(results))
        work = work or Cost(seconds=sum(each.seconds for each in copies))
        return _Figures(
            work, saved, 2 * inner + sum(map(self.size, values)) if backward is None else backward
        )

    def operator(self, site: Site) -> Linearised:
        call, output = site.call, infer(site.call).output
        results = list(instances(output, TensorMetadata))
        args, kwargs = substitute((site.args, site.kwargs), fx.Node, lambda _: ...)
        op = partial(attention_to_differentiate, attention_in_range) if call.op is ATTENTION else call.op
        function = with_copies(op, args, kwargs, ())
        name = call.op.overloadpacket.__name__.strip("_")
        is_random_call = is_random(call.op, call.args, call.kwargs)
        results = [each if 0 not in each.stride else dense_like(each) for each in results]
        figures = _by_sizes(partial(self._of_operator, call, site.wanted))
        taped = _Taped(name, by_autograd(function), results, figures, is_random_call=is_random_call)
        is_unknown = is_foreign(call.op) and not self._emit.stamp.repeatable
        # cuDNN's recurrent layers draw from a state of their own, which cannot be rewound.
        has_own_state = (
            results[0].device.type == "cuda" and call.named().get("dropout") and call.named().get("train")
        )
        taped = replace(taped, repeatable=not (is_unknown or has_own_state), kind=(call, site.wanted))
        found = self._call(taped, site.inputs, site.wanted)
        if isinstance(output, TensorMetadata):
            return found._replace(result=found.result[0])
        places = [at for at, each in enumerate(output) if isinstance(each, TensorMetadata)]
        result = tuple(
            dict(zip(places, found.result, strict=True)).get(at, each) for at, each in enumerate(output)
        )
        return Linearised(result, lambda given: found.pull_back([given[at] for at in places]))

    def unknown(self, node: fx.Node, args: Sequence[Any], wanted: Sequence[bool]) -> Linearised:
        """A node of the forward graph whose target is no operator."""
        info, target = NodeInfo(node), node.target
        if info.passes_through is not None:
            state, *tensors = args
            flags = iter(wanted[1:])
            found = self._hooks(
                node.target, [state], tensors, [bool(each) and next(flags) for each in tensors]
            )
            present = [at for at, each in enumerate(tensors) if each]
            return Linearised(tuple(tensors), lambda given: [None, *map(found(given).__getitem__, present)])
        if not isinstance(target, Opaque):
            return Linearised(self._emit.add(target, args, {}, node.name, None), lambda _: ())
        results = info.tensor_meta
        values = [*map(self._emit.value, args), *results]
        figures = _by_sizes(partial(self._of_opaque, target, values, results))
        traits = info.repeatable, info.draws, target.by_users_code, (target.name, *values, *wanted, figures())
        taped = _Taped(target.name, target.recording, results, figures, *traits)
        return self._call(taped, args, wanted)

    def watched(self, node: fx.Node, value: fx.Node, retain: Callable[[int, fx.Node], None]) -> Linearised:
        """An alias, which may stand for a hook on a tensor or for `retain_grad`."""
        if callable(watcher := NodeInfo(node).watcher):

            def register(leaf: torch.Tensor) -> list[torch.Tensor]:
                watcher(view := leaf.view_as(leaf))
                return [view]

            return Linearised(value, self._hooks(register, [], [value], [True]))

        def pull_back(given: Sequence[Any]) -> Sequence[Any]:
            if isinstance(watcher, int):
                retain(watcher, given[0])
            return given

        return Linearised(value, pull_back)

    def _hooks(
        self, attach: Any, state: Sequence[fx.Node], tensors: Sequence[Any], wanted: Sequence[bool]
    ) -> Callable[[Sequence[Any]], Sequence[Any]]:
        values = [each and self._emit.value(each) for each in tensors]
        copies = [dense_like(each) for each in values if each]
        figures = _by_sizes(lambda: _Figures(Cost(), 0, 2 * sum(map(self.size, copies))))
        taped = _Taped("hook", on_stand_ins(attach, values), (), figures)
        taped = replace(taped, repeatable=False, by_users_code=True, kind=("hook", *values, *wanted))
        (tape,) = self._record(taped, state, wanted)
        return lambda given: self._pull(taped, tape, given, (), values, wanted)

    def _call(self, taped: _Taped, tensors: Sequence[fx.Node], wanted: Sequence[bool]) -> Linearised:
        *results, tape = self._record(taped, tensors, wanted)
        values, held = list(map(self._emit.value, tensors)), [*tensors, *results]
        return Linearised(tuple(results), lambda given: self._pull(taped, tape, given, held, values, wanted))

    def _record(self, taped: _Taped, args: Sequence[fx.Node], wanted: Sequence[bool]) -> tuple[fx.Node, ...]:
        def outcome() -> Outcome:
            work, saved, _ = taped.figures()
            stand_ins = hardware(self._device).rounded(16) * len(wanted)
            tape = TensorMetadata((saved + stand_ins,), (1,), torch.uint8, self._device)
            # User's code may return a view of what it was given, which is then copied.
            copies = sum(map(self.size, taped.results)) * (1 + taped.by_users_code)
            temporary = max(work.temporary_bytes, self.size(tape)) + copies
            return Outcome((*taped.results, tape), replace(work, temporary_bytes=temporary))

        target, values = Recorded(taped.name, taped.recording, wanted, taped.results), outcome().results
        node = self._emit.add(target, args, {}, taped.name, values)
        describe(node, outcome, taped.kind)
        NodeInfo(node).repeatable, NodeInfo(node).draws = taped.repeatable, taped.is_random_call
        items = self._emit.items(node, values)
        NodeInfo(items[-1]).is_tape = True
        NodeInfo(items[-1]).holds_operands = taped.by_users_code or not taped.repeatable
        return items

    def _pull(
        self,
        taped: _Taped,
        tape: fx.Node,
        given: Sequence[fx.Node | None],
        held: Sequence[fx.Node],
        values: Sequence[Any],
        wanted: Sequence[bool],
    ) -> list[fx.Node | None]:
        layouts = [
            dense_like(v) if flag and is_inexact(v) else None for v, flag in zip(values, wanted, strict=True)
        ]
        gradients = tuple(each for each in layouts if each)
        target = PulledBack(taped.name, layouts, taped.by_users_code)
        node = self._emit.add(target, (tape, list(given), *held), {}, target.__name__, gradients)
        copied = [dense_like(self._emit.value(each)) for each in given if each and taped.by_users_code]

        def outcome() -> Outcome:
            work, _, workspace = taped.figures()
            size, cotangents = sum(map(self.size, gradients)), sum(map(self.size, copied))
            # The gradients come first, and then copies of those that are laid out otherwise.
            temporary = size + max(workspace + cotangents, 0 if self._as_eager else size + cotangents)
            cost = Cost(int(work.flops * _BACKWARD_WORK), temporary, work.seconds * _BACKWARD_WORK)
            return Outcome(gradients, replace(cost, is_uneven=work.is_uneven))

        describe(node, outcome, (taped.kind, *map(bool, given)))
        supply = iter(self._emit.items(node, gradients))
        return [each and next(supply) for each in layouts]


def describe(node: fx.Node, outcome: Callable[[], Outcome], kind: Any = None) -> None:
    """Tells analysis what a node that is no operator gives and takes."""
    known = _by_sizes(outcome)
    NodeInfo(node).outcome = lambda _: known()._replace(results=resolved(known().results))
    NodeInfo(node).kind = kind


def _by_sizes(function: Callable[[], T]) -> Callable[[], T]:
    """It is worked out now, and again only where symbols have other values."""
    cached = lru_cache(maxsize=1)(lambda values: function())
    now: Callable[[], Any] = (lambda: tuple((current_values() or {}).items())) if followed() else tuple
    cached(now())
    return lambda: cached(now())
