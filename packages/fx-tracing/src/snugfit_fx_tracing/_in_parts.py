"""Runs a call that cannot be captured whole: record, and compute what is pending whenever data is needed."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit import SnugfitError
from snugfit.internal.calls import (
    MODULE_CALLS,
    Fetched,
    RunPart,
    allow_writes_with_gradients,
    has_storage,
    interruptible,
    storage_id,
    unobserved,
)
from snugfit.internal.devices import hardware
from snugfit.internal.effects import is_differentiable, is_operator, written_arguments
from snugfit.internal.operators import apart, instances, substitute
from snugfit.plugin import Call, TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.dependencies import Dependencies
from snugfit_fx_tracing._guards.state import tensors_in
from snugfit_fx_tracing._record.autograd import spell_out_grad_mode
from snugfit_fx_tracing._record.nodes import RecordInfo
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.selections import COUNTED
from snugfit_fx_tracing._record.session import run_recorded
from snugfit_fx_tracing._record.statements import real_autograd
from snugfit_fx_tracing._record.tensors import gradient_state, is_ordinary
from snugfit_fx_tracing._rewind import Rewind
from snugfit_fx_tracing._traced import Traced, become, drop_disguises, traced_of, value_of, without_data

_EXPOSE_MEMORY = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


class KnownState(NamedTuple):
    """The model's."""

    names: Mapping[int, str]
    """By id."""
    tensors: list[torch.Tensor]


class _PartRecorder(Recorder):
    runs_as_it_goes = True

    def __init__(
        self,
        name_of: Callable[[object], str | None],
        run: RunPart,
        weights: Sequence[torch.Tensor],
        answers: list[Any],
        trace_backwards: Callable[[Recorder], object],
        rewind: Rewind | None,
    ) -> None:
        super().__init__(name_of)
        self._trace_backwards, self._rewind = trace_backwards, rewind
        self._run, self.answers = run, answers
        self._unused = {id(each): each.nbytes for each in weights if gradient_state(each) == (True, False)}
        """The weights that will get new gradients if later parts use them."""
        self._held: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._unfinished: tuple[fx.Graph, Sequence[torch.Tensor], Sequence[Traced]] | None = None
        self._exposed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def share_with_numpy(self, tensor: torch.Tensor) -> None:
        self._exposed.add(tensor.untyped_storage())

    def note_irreversible(self, reason: str) -> None:
        if self._rewind:
            self._rewind.obstacle = reason

    def _before_writing(self, written: Iterable[torch.Tensor]) -> None:
        if self._rewind:
            with self.outside():
                storages = (each.untyped_storage() for each in written if has_storage(each))
                self._rewind.keep(each for each in storages if each not in self._held)

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _gives_a_value_a_gradient(op, args, kwargs):
            result = self.interrupt("", op, args, kwargs)
            for tensor in list(self.alive.values()):
                self._follow(tensor)
            return result
        # Memory that another library shares may change before the graph runs, so it is used at once.
        if self._exposed and any(map(self._is_exposed, instances((args, kwargs), torch.Tensor))):
            if op.is_view or written_arguments(op, args, kwargs):
                return self.interrupt("", op, args, kwargs)
            args, kwargs = substitute((tuple(args), kwargs), torch.Tensor, self._as_it_is_now)
        result = super().record(op, args, kwargs)
        if op in COUNTED:
            self.answers.append(next(instances(result, torch.Tensor)).shape[0])
        return result

    def _is_exposed(self, tensor: torch.Tensor) -> bool:
        real = traced.computed if (traced := traced_of(tensor)) else tensor
        return real is not None and is_ordinary(real) and real.untyped_storage() in self._exposed

    def _as_it_is_now(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_exposed(tensor):
            return tensor
        with self.outside():
            copy = value_of(tensor).clone()
            self._hold(copy, ())
        return copy

    def interrupt(self, reason: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.flush()
        given = [each for each in instances((args, kwargs), torch.Tensor) if traced_of(each)]
        real_args, real_kwargs = substitute((tuple(args), kwargs), torch.Tensor, value_of)
        if is_operator(function):
            self._before_writing(instances(written_arguments(function, real_args, real_kwargs), torch.Tensor))
        # An operator that has reached the dispatch mode is past autocast and `__torch_function__` already.
        with self._aside() if self.mode.is_active else self.outside():
            result = function(*real_args, **real_kwargs)
        with self.outside():
            self._hold(result, list(instances((real_args, real_kwargs), torch.Tensor)))
            if function in _EXPOSE_MEMORY:
                self.share_with_numpy(real_args[0])
            for tensor in given:
                self._follow(tensor)
        # An in-place operator must give back the very object that it was given.
        traced = {id(value_of(each)): each for each in given}
        if not any(id(tensor) in traced for tensor in instances(result, torch.Tensor)):
            return result
        return substitute(result, torch.Tensor, lambda tensor: traced.get(id(tensor), tensor))

    @contextmanager
    def _aside(self) -> Iterator[None]:
        try:
            self.is_aside = True
            with self._way_out.as_the_model(), MODULE_CALLS.handled_by(None), real_autograd():
                yield
        finally:
            self.is_aside = False

    def _follow(self, tensor: torch.Tensor) -> None:
        """After a call that may have changed the shape of the real tensor, or given it a gradient."""
        real = value_of(tensor)
        if real.shape != tensor.shape:
            private.take_shape(tensor, without_data(Traced(None, TensorMetadata.of(real), None), False))
        if real.requires_grad != tensor.requires_grad and tensor.is_leaf:
            tensor.requires_grad = real.requires_grad

    def backward(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A plan has no double backward, and no gradient for a tensor in its middle."""
        goals = instances((kwargs.get("inputs"), args[1:2]), torch.Tensor)
        if kwargs.get("create_graph") or any(each.node for each in filter(None, map(traced_of, goals))):
            self.flush(_as_it_is)
        result = self.interrupt("", function, args, kwargs)
        self.note_irreversible("it runs a backward pass")
        return result

    def step_aside(self, reason: str) -> None:
        self.interrupt(reason, self.make_real, (), {})
        self.is_aside = True

    def make_real(self) -> None:
        for key, tensor in list(self.alive.items()):
            if (computed := self.record_of(tensor).computed) is not None:
                del self.alive[key]
                become(tensor, computed)

    def flush(self, run: RunPart | None = None) -> None:
        """Computes every tensor that Python still holds."""
        if run is None and any(RecordInfo(node).pending for node in self.graph.nodes):
            with self.outside():  # Or the start of its thread would be one more gap.
                apart(partial(self._trace_backwards, self))
        graph, inputs = self.graph, list(self.inputs.values())
        if len(graph.nodes) == len(inputs):
            self.start_graph()
            return
        pending = [traced for traced in map(self.record_of, self.alive.values()) if traced.computed is None]
        self._before_writing(each for node, each in self.inputs.items() if RecordInfo(node).storage_writes)
        self._unfinished = graph, inputs, pending
        self.start_graph()
        self._compute(graph, inputs, pending, run or self._run)
        self._unfinished = None

    def recover(self) -> None:
        """After an interrupt. What was cut short runs again from its start."""
        if self._unfinished is not None and all(each.node for each in self._unfinished[-1]):
            if self.graph is self._unfinished[0]:
                self.start_graph()
            self._compute(*self._unfinished, self._run)
        self.flush()

    def _compute(
        self, graph: fx.Graph, inputs: Sequence[torch.Tensor], pending: Sequence[Traced], run: RunPart
    ) -> None:
        if not graph.find_nodes(op="output"):
            graph.output(tuple(traced.node for traced in pending))
            spell_out_grad_mode(graph)
        # The gap may lie in a `no_grad` block that the pending operators do not.
        gradients = torch.set_grad_enabled(is_differentiable(graph))
        with gradients, self.outside(), MODULE_CALLS.handled_by(None), real_autograd():
            held = sum(self._held.values()) + self._later_gradients(inputs) * is_differentiable(graph)
            with self._way_out.observed():
                outputs = run(graph, inputs, held)
            self._hold(outputs, inputs)
            allow_writes_with_gradients(outputs)
        for traced, output in zip(pending, outputs, strict=True):
            traced.settle(output)

    def _later_gradients(self, inputs: Sequence[torch.Tensor]) -> int:
        """What may be alive beside this part's backward pass, from those of the parts that follow it."""
        for tensor in inputs:
            self._unused.pop(id(tensor), None)
        records = map(self.record_of, self.alive.values())
        earlier = (each.computed for each in records if each.computed is not None)
        return sum(self._unused.values()) + sum(each.nbytes for each in earlier if each.requires_grad)

    def _hold(self, results: Any, inputs: Sequence[torch.Tensor]) -> None:
        old = {storage_id(tensor) for tensor in inputs if is_ordinary(tensor)}
        for tensor in instances(results, torch.Tensor):
            if is_ordinary(tensor) and not isinstance(tensor, Fetched) and storage_id(tensor) not in old:
                storage = tensor.untyped_storage()
                self._held[storage] = hardware(storage.device).in_blocks(storage.nbytes())


def _gives_a_value_a_gradient(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """By a write into memory that is real already. Only autograd knows which views of it get one too."""

    def lacks_one(tensor: torch.Tensor) -> bool:
        is_pending = (traced := traced_of(tensor)) and traced.memory and not traced.memory.external
        return not (is_pending or tensor.requires_grad) and (
            tensor.is_floating_point() or tensor.is_complex()
        )

    written = instances(written_arguments(op, args, kwargs), torch.Tensor)
    if not (torch.is_grad_enabled() and any(map(lacks_one, written))):
        return False
    return any(each.requires_grad for each in instances((args, kwargs), torch.Tensor))


def _as_it_is(graph: fx.Graph, inputs: Sequence[torch.Tensor], held_bytes: int) -> Sequence[torch.Tensor]:
    return fx.GraphModule(torch.nn.Module(), graph, "Part").forward(*inputs)  # type: ignore[no-any-return]


def _walked(roots: Sequence[Any]) -> KnownState:
    state = Dependencies(roots)
    return KnownState(state.names, tensors_in(state.found()[0]))


@interruptible
def _recorded_and_computed(recorder: _PartRecorder, call: Call) -> Any:
    with unobserved():
        result = run_recorded(recorder, call)
    recorder.flush()
    recorder.make_real()
    return result


def run_in_parts(
    call: Call,
    run: RunPart,
    answers: list[Any],
    known: KnownState | None,
    trace_backwards: Callable[[Recorder], object],
    rewind: Rewind | None,
) -> Any:
    """What Python reads from tensors is added to `answers`."""
    roots = [inspect.unwrap(call.function), call.function, *call._foreign]
    names, tensors = known or _walked(roots)
    tensors[:] = filter(is_ordinary, tensors)
    recorder = _PartRecorder(
        lambda value: names.get(id(value)), run, tensors, answers, trace_backwards, rewind
    )
    tensors.clear()  # They would keep alive what the call replaces.
    try:
        return _recorded_and_computed(recorder, call)
    except (KeyboardInterrupt, SystemExit):
        drop_disguises(recorder.alive.values())
        # The model may be saved next, so what it holds must have values. Anything else is not waited for.
        if any(map(traced_of, tensors_in(Dependencies([*roots, *call._containers]).found()[0]))):
            with suppress(Exception):
                recorder.recover()
        raise
    except Exception as error:
        if not private.is_about_missing_data(error):
            # What the model did before its error stands, as it would have in eager.
            with suppress(Exception):
                recorder.flush()
            raise
        raise SnugfitError(
            f"A compiled extension {recorder.stopped_at or ''} reads tensors without going through torch's "
            "dispatcher, after a part of the call had run. Register it with torch.library.custom_op, "
            "or fit the modules before and after it separately."
        ) from error
    finally:
        recorder.make_real()
