"""Captures a call: its graph, the guards that say when that graph holds, and its Python side effects."""

from __future__ import annotations

import gc
import inspect
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import compress, count
from typing import Any

import torch
from torch import fx

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import (
    RunPart,
    interrupt_behind,
)
from snugfit.internal.devices import CPU
from snugfit.internal.effects import is_differentiable
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Crowded
from snugfit.internal.sizes import followed, sizes_in, with_numbers
from snugfit.internal.text import warn
from snugfit.plugin import Call, Gap
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._arguments import same_attributes, with_placeholders
from snugfit_fx_tracing._backwards import Backwards
from snugfit_fx_tracing._comparison import first_difference
from snugfit_fx_tracing._guards.changes import change_in
from snugfit_fx_tracing._in_parts import KnownState, run_in_parts
from snugfit_fx_tracing._record.autograd import spell_out_grad_mode
from snugfit_fx_tracing._record.derivatives import drop_unused_gradients
from snugfit_fx_tracing._record.folding import Folder, TooLong
from snugfit_fx_tracing._record.guesses import Guesses, has_changed
from snugfit_fx_tracing._record.questions import question_about, same_answer
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.session import run_recorded
from snugfit_fx_tracing._record.tensors import first_obstacle, gradient_state
from snugfit_fx_tracing._replay.effects import Effects
from snugfit_fx_tracing._replay.template import TemplateReader, TemplateWriter, outputs_in
from snugfit_fx_tracing._resizing import resized
from snugfit_fx_tracing._rewind import Rewind
from snugfit_fx_tracing._traced import NeedsAutograd, NeedsValues, Untraceable, become, traced_of
from snugfit_fx_tracing._traced_state import TracedState

_STARTS_AGAIN = (
    "The call starts again with the model's state offloaded, because the part after its graph break does not "
    "fit beside that state. What it has done is undone, except for prints, and for changes to globals and "
    "closures that it first reached after the break. To avoid the restart, use snugfit.offload."
)


class RecordedCall:
    """Implements `snugfit.plugin.Capture`. It keeps none of the call's or the model's tensors.

    `hidden` gives values, for guards, to those of the call's tensors that are on the meta device. `sizes`
    has an expression for each of the call's numbers, and the capture then serves many values of them.
    """

    def __init__(
        self,
        call: Call,
        hidden: Mapping[int, torch.Tensor] | None = None,
        device: Any = None,
        sizes: Sequence[int] | None = None,
        guesses: Guesses | None = None,
        has_autograd: bool = False,
        folds: bool = False,
    ) -> None:
        """If it `folds`, a very long graph with no gradients gets a node for each call of a large module."""
        self._has_autograd, self._folds = has_autograd, folds
        self._around: frozenset[int] | None = None
        while True:
            try:
                self._capture(call, hidden, device, sizes, guesses)
            except NeedsAutograd:
                if sizes is not None:
                    raise
                self._has_autograd, self._folds = True, False
            except TooLong as stop:
                self._around = stop.around
            else:
                if not (self._folded and is_differentiable(self.graph)):
                    return
                self._folds = False

    def _capture(
        self,
        call: Call,
        hidden: Mapping[int, torch.Tensor] | None,
        device: Any,
        sizes: Sequence[int] | None,
        guesses: Guesses | None,
    ) -> None:
        has_autograd = self._has_autograd
        self._kept = (inspect.unwrap(call.function), call.function, *call._foreign)
        classes = {type(each) for each in call._containers}
        state = TracedState([*self._kept, *classes, *private.global_hook_tables()], call._containers)
        self.gap: Gap | None = None
        self.error: Exception | None = None
        self._start_again: Untraceable | None = None
        self._spent = self._single_use = self._gives_gradients = False
        self._replaced: Sequence[Any] = ()
        present = (t.device for t in (*call.tensors, *state.tensors) if not t.is_meta and _has_dimensions(t))
        self._device = device or next(present, CPU)
        names = state.names
        recorder = Recorder(lambda value: names.get(id(value)), has_autograd)
        if sizes is not None and (symbols := followed()):
            symbols.locate, recorder.guesses = recorder.place, guesses
        if guesses is not None:
            guesses.start(recorder)
        folder = Folder(recorder, self._around, state) if self._folds else None
        outputs = self._trace(call, state, recorder, folder, hidden or {}, sizes)
        self._folded = folder is not None and folder.has_folded
        self.depends_on_data, self.answers = recorder.depends_on_data, (guesses or recorder).answers
        self._fixed_selections, recorder.guesses = recorder.fixed_selections, None
        self._settle_escapes(recorder, call)
        if self._start_again is not None:
            raise self._start_again
        self._single_use |= self.gap is None and not state.is_repeatable
        self.blind_spots = state.blind_spots if self.gap is None else []
        self._backwards = self._trace_backwards(recorder)
        self._undoable = state.undoable() if self.gap else None
        with private.without_torch_function():
            self._guard = state.guard(self._replaced)
        tensors = [*call.tensors, *self._guard.tensors()]
        self._names = self.gap and (names, [names.get(id(each)) for each in self._guard.tensors()])
        self._note_inputs(recorder, tensors)
        info, stored = (
            NodeInfo(recorder.graph.output(tuple(outputs))),
            self._effects.in_arguments if outputs else (),
        )
        info.takes_gradients = has_autograd
        info.cached = tuple(at for at in sorted(stored) if not NodeInfo(outputs[at]).requires_grad)
        if has_autograd and not self._gives_gradients:
            drop_unused_gradients(recorder.graph)
        spell_out_grad_mode(recorder.graph)
        self.graph, self.constant_bytes = recorder.graph, recorder.constant_bytes
        self._module: fx.GraphModule | None = None
        self.guard_bytes, self._has_symbols = self.guard_bytes_now(), sizes is not None

    def _trace_backwards(self, recorder: Recorder) -> Backwards:
        return Backwards(recorder, self._device, partial(RecordedCall, device=self._device))

    def guard_bytes_now(self) -> int:
        """At the present values of its symbols."""
        return max((question.peak_bytes for question, _ in self.guards), default=0)

    @property
    def module(self) -> fx.GraphModule:
        if self._module is None:
            self._module = fx.GraphModule(torch.nn.Module(), self.graph, "Captured")
        return self._module

    @property
    def has_side_effects(self) -> bool:
        return self.gap is not None or bool(self._effects)

    def _trace(
        self,
        call: Call,
        state: TracedState,
        recorder: Recorder,
        folder: Folder | None,
        hidden: Mapping[int, Any],
        sizes: Sequence[int] | None,
    ) -> list[fx.Node]:
        given, handled = with_placeholders(self._device, call, recorder, hidden, sizes), sys.exception()
        wrappers = {id(each): at for at, each in enumerate(given.tensors) if private.is_wrapper(each)}
        try:
            with state.undone(recorder, self._device, given._containers) as undo, same_attributes(given):
                result = run_recorded(recorder, given, folder)
            if recorder.guesses is not None:
                recorder.guesses.settle(recorder.graph)
        except SnugfitError:
            raise
        except (NeedsAutograd, TooLong) as stop:
            self._start_again = stop.with_traceback(None)
            return []
        except (NeedsValues, Exception) as stop:
            if interrupt_behind(stop, handled):
                raise
            self.gap = _gap_for(stop, recorder.stopped_at or "in the model")
            self.error = stop.with_traceback(None) if isinstance(stop, Exception) else None
            return []
        outputs: dict[int, tuple[int, fx.Node]] = {}

        def output_index(tensor: torch.Tensor) -> int:
            self._gives_gradients |= traced_of(tensor) is not None and tensor.requires_grad
            return outputs.setdefault(id(tensor), (len(outputs), recorder.node_of(tensor)))[0]

        writer = TemplateWriter(output_index, given._containers, state.names, wrappers)
        self._result, self._effects = writer.describe(result), Effects(undo, writer)
        self.stored = self._effects.stored(state.names, outputs_in(self._result))
        self._replaced = self._effects.replaced(writer)
        self._single_use |= writer.shares_new_objects or undo.random_after is not None
        if cause := undo.gap or recorder.why_not_replayable() or first_obstacle(recorder.inputs.values()):
            self.gap = Gap(cause, "in the model", resumable=True)
        return [node for _, node in outputs.values()]

    def _settle_escapes(self, recorder: Recorder, call: Call) -> None:
        """Traced tensors that are still alive were stored where the snapshot does not see."""
        if recorder.alive:
            gc.collect()
        arguments = set(map(id, call.tensors))
        escaped = list(recorder.alive.values())
        recorder.alive.clear()
        for tensor in escaped:
            traced = recorder.record_of(tensor)
            # A table that a library caches, such as a causal mask, is simply computed.
            question = question_about(lambda value: value, (traced.node,), limited=False)
            known = question and all(leaf in recorder.values for leaf in question.leaves)
            known = known and traced.cls is torch.Tensor
            if question and known and not any(id(recorder.inputs[n]) in arguments for n in question.leaves):
                become(tensor, question.ask(recorder.values))
                self._single_use = True
            elif self.gap is None:
                place = f"in {NodeInfo(traced.node).module or 'the top level'}" if traced.node else ""
                self.gap = Gap("a tensor is stored where snugfit cannot follow it", place, resumable=True)

    def _note_inputs(self, recorder: Recorder, tensors: Sequence[torch.Tensor]) -> None:
        places = {id(tensor): at for at, tensor in reversed(list(enumerate(tensors)))}
        self._constants = [tensor for tensor in recorder.inputs.values() if id(tensor) not in places]
        places.update(zip(map(id, self._constants), count(len(tensors))))
        self._places = [places[id(tensor)] for tensor in recorder.inputs.values()]
        self._placeholders = list(recorder.inputs)
        self._fixed = [not sizes_in(NodeInfo(node).tensor_meta) for node in recorder.inputs]
        self._layouts = self._layouts_of(list(recorder.inputs.values()))
        self._sharing = _sharing(tensors)
        infos = map(NodeInfo, recorder.inputs)
        states = [(each.is_leaf and not each.is_made_a_leaf, each.has_gradient) for each in infos]
        self._gradients = states if self._has_autograd or is_differentiable(recorder.graph) else None
        self.guards = recorder.guards
        recorder.inputs.clear()
        recorder.values.clear()

    def _layouts_of(self, inputs: Sequence[torch.Tensor]) -> list[list[Any]]:
        """Strides that have symbols are among the call's sizes."""
        strides = list(map(torch.Tensor.stride, compress(inputs, self._fixed)))
        return [strides, *(list(map(read, inputs)) for read in (torch.Tensor.is_conj, torch.Tensor.is_neg))]

    def placeholders(self, call: Call) -> list[tuple[fx.Node, int, torch.Tensor]]:
        """Each placeholder with its tensor, and that tensor's index among the call's and the model's."""
        tensors = [*call.tensors, *self._guard.tensors(), *self._constants]
        return [(node, at, tensors[at]) for node, at in zip(self._placeholders, self._places, strict=True)]

    def is_current(self) -> bool:
        return self.state_tensors() is not None

    def state_tensors(self) -> list[torch.Tensor] | None:
        """The model's, if all else is as it was."""
        with private.without_torch_function():
            tensors = None if self._spent else self._guard.check()
        self._spent |= tensors is not None and not self._backwards.are_current()
        return None if self._spent else tensors

    @property
    def is_replayable(self) -> bool:
        """Its graph does all that the call does, as often as it is run."""
        return not (self.has_side_effects or self._single_use)

    def result_places(self) -> list[int | None]:
        """Of a call that returns a list: which of the graph's outputs each item is."""
        return [None if each is None else each.index for each in self._result.contents.values]

    def _inputs(self, call: Call) -> list[torch.Tensor] | None:
        state = self.state_tensors()
        if state is None or _sharing(tensors := [*call.tensors, *state]) != self._sharing:
            return None
        inputs = list(map([*tensors, *self._constants].__getitem__, self._places))
        # A new gradient counts against the budget; one that is added to an old one does not.
        is_same = self._gradients is None or self._gradients == list(map(gradient_state, inputs))
        return inputs if is_same else None

    def bind(self, call: Call) -> list[torch.Tensor] | None:
        with private.without_torch_function():
            inputs = self._inputs(call)
            if inputs is None or self._layouts_of(inputs) != self._layouts:
                return None
        if self._has_symbols and not all(each.is_cheap(self._placeholders) for each, _ in self.guards):
            return None
        values = dict(zip(self._placeholders, inputs, strict=True)) if self.guards else {}
        if not all(same_answer(question.ask(values), answer) for question, answer in self.guards):
            return None
        self._spent = self._single_use
        return inputs

    def finish(self, call: Call, outputs: Sequence[torch.Tensor]) -> Any:
        reader = TemplateReader(outputs, call._containers, call.tensors)
        self._effects.apply(reader)
        return reader.fill(self._result)

    def why_stale(self, call: Call, has_same_sizes: bool) -> str | None:
        """For the report: why this does not serve a call that differs at most in its sizes."""
        if self.blind_spots:
            return f"reading {self.blind_spots[0]}"
        with private.without_torch_function():
            if self._guard.check() is None:
                return change_in(self._guard, self._kept)
            if self._single_use or self._spent:
                return "a trace that could serve only once, as when a call fills a library's cache"
            if self._inputs(call) is None:
                has_gradients = self._gradients is not None
                return "a change in which weights have a .grad" if has_gradients else "newly shared tensors"
        is_branch = has_same_sizes and self.guards and not self._has_symbols
        return "a branch on a tensor that went another way" if is_branch else None

    def result(self, call: Call, outputs: Sequence[torch.Tensor]) -> Any:
        """As `finish`, with no side effects."""
        return TemplateReader(outputs, call._containers, call.tensors).fill(self._result)

    def reads_other_numbers(self, answers: Sequence[Any] | None, exact: Collection[int]) -> bool:
        pairs = enumerate(zip(answers or (), self.answers, strict=False))
        return any(has_changed(*pair) for at, pair in pairs if at not in exact)

    def with_symbols(
        self, call: Call, sizes: Sequence[int], answers: Sequence[Any] | None, exact: set[int]
    ) -> RecordedCall | str:
        """The captured call again, with `sizes` for its numbers; or the reason why it cannot have symbols.

        What depends on data becomes a symbol too, if it is a gap or differs from an earlier call's `answers`.
        The places of those that had better be guards after all are added to `exact`.
        """
        symbols, guesses = followed(), None
        if symbols and (self.gap or self._fixed_selections or self.reads_other_numbers(answers, exact)):
            guesses = Guesses(symbols, answers, exact)
        found = self._with_symbols(call, sizes, guesses)
        if symbols and guesses and isinstance(found, str):
            pinned = guesses.loosened.keys() & symbols.pins
            exact.update(guesses.loosened[name] for name in pinned or guesses.loosened)
        return found

    def _with_symbols(self, call: Call, sizes: Sequence[int], guesses: Guesses | None) -> RecordedCall | str:
        if self._folded:
            return "its graph is so long that it is planned by modules"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They have been given, or will be.
            try:
                other = RecordedCall(call, sizes=sizes, guesses=guesses, has_autograd=self._has_autograd)
            except NeedsAutograd:  # It lies past what was a gap. The next try has it from the start.
                self._has_autograd = True
                return self._with_symbols(call, sizes, guesses)
            except (SnugfitError, NeedsValues) as error:
                return str(error)
        if other.gap is not None:
            return str(other.gap)
        if other._single_use:
            return (
                "its trace cannot be replayed, as it changes a library's state or keeps a size out of reach"
            )
        is_comparable = self.gap is None and other._fixed_selections == self._fixed_selections
        place = first_difference(self.graph, other.graph) if is_comparable else None
        return other if place is None else f"the model tells a symbol from an integer {place}"

    def in_numbers(self) -> RecordedCall:
        """Of one with symbols: a copy for analysis, at their present values."""
        other = copy(self)
        other.graph, other.guard_bytes = with_numbers(self.graph), self.guard_bytes_now()
        return other

    def resembles(self, call: Call) -> bool:
        if self._single_use or self._inputs(call) is None:
            return False
        answers = (
            [answer for _, answer in each.guards] for each in (self, RecordedCall(call, folds=self._folds))
        )
        return same_answer(*answers)

    def at_sizes(self, call: Call, sizes: Sequence[int]) -> RecordedCall | None:
        if self._single_use or self.gap is not None:
            return None
        leaves = {leaf for question, _ in self.guards for leaf in question.leaves}
        read = {id(tensor) for node, _, tensor in self.placeholders(call) if node in leaves}
        with warnings.catch_warnings(), suppress(SnugfitError):
            warnings.simplefilter("ignore")
            other = RecordedCall(*resized(call, sizes, read), self._device, folds=self._folds)
            return other if other.gap is None else None
        return None

    def run_in_parts(self, call: Call, run: RunPart, rewind: Rewind | None = None) -> Any:
        self.answers = []
        return run_in_parts(call, run, self.answers, self._known_state(), self._trace_backwards, rewind)

    def run_or_take_back(self, call: Call, run: RunPart) -> Any:
        """As `run_in_parts`. A refusal takes the earlier parts back, and `Crowded` passes only if it can."""
        assert self._undoable is not None
        rewind = Rewind(self._undoable, call, self._device)
        try:
            return self.run_in_parts(call, run, rewind)
        except Crowded as refusal:
            if not rewind.take_back():
                raise refusal.for_good(f"The call cannot start again, as {rewind.obstacle}.") from None
            warn(_STARTS_AGAIN)
            raise
        except BudgetError:
            rewind.take_back()
            raise

    def _known_state(self) -> KnownState | None:
        """While the guard holds, the model need not be walked again."""
        if not self._names or (tensors := self._guard.check()) is None:
            return None
        named = {
            id(each): name for each, name in zip(tensors, self._names[1], strict=True) if name is not None
        }
        return KnownState(self._names[0] | named, [each for each in tensors if id(each) in named])


def _gap_for(stop: BaseException, place: str) -> Gap:
    if isinstance(stop, NeedsValues):
        return Gap(stop.reason, place, resumable=not isinstance(stop, Untraceable))
    cause = str(stop).partition("\n")[0][:200]
    return Gap(f"tracing failed with {type(stop).__name__}: {cause}", place, resumable=False)


def _has_dimensions(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.ndim > 0


def _sharing(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Which of the tensors are one and the same, as tied weights are."""
    ids = list(map(id, tensors))
    return list(map(dict(zip(ids, count())).__getitem__, ids))
