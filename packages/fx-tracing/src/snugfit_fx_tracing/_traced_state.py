"""The Python state of one trace: found as the trace runs, put back afterwards, and then guarded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.dependencies import Dependencies
from snugfit_fx_tracing._guards.frames import FrameWatch
from snugfit_fx_tracing._guards.reach import Binding, Reach, items_of
from snugfit_fx_tracing._guards.state import StateGuard, tensors_in
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._replay.effects import Undo
from snugfit_fx_tracing._traced import NeedsValues, Untraceable


class TracedState:
    def __init__(self, roots: Sequence[Any], arguments: Sequence[Any]) -> None:
        self._dependencies = Dependencies(roots, arguments)
        self.names, self.blind_spots = self._dependencies.names, self._dependencies.blind_spots
        self._own, self._watched = self._dependencies.found()
        self.tensors = tensors_in(self._own)
        """Those that can be found before the call runs."""
        self._before = [StateGuard(self._watched)]
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._printed: Sequence[Any] = ()
        self._frames: FrameWatch | None = None

    def as_it_is(self, module: torch.nn.Module) -> Callable[[], bool]:
        """During the trace. It says whether a call of `module` would still find all that it does now."""
        frames, dependencies = self._frames, Dependencies([module, *private.global_hook_tables()])
        assert frames is not None
        for code, table in frames.seen:
            dependencies.ran(code, table)
        reach, watched = dependencies.found()
        reach.include(watched)
        guard, printed = StateGuard(reach), len(self._printed)
        tensors = list(map(id, guard.tensors()))

        def holds() -> bool:
            if reach.generators or dependencies.unwatchable or len(self._printed) > printed:
                return False
            return self.is_repeatable and (now := guard.check()) is not None and list(map(id, now)) == tensors

        return holds

    @property
    def frames_seen(self) -> int:
        return len(self._frames.seen) if self._frames else 0

    @property
    def is_repeatable(self) -> bool:
        """After the trace. One that changed a library's state, as by filling a cache, serves only once."""
        if self._dependencies.unwatchable or self.blind_spots:
            return False
        return all(guard.check() is not None for guard in self._before)

    @contextmanager
    def undone(self, recorder: Recorder, device: torch.device, arguments: Sequence[Any]) -> Iterator[Undo]:
        """A model with no weights is traced as if it were on `device`."""
        undo = Undo(self._own, arguments)
        self._printed = undo.printed

        def stand_in(tensor: torch.Tensor) -> torch.Tensor:
            return recorder.stand_in(tensor, device, self.names[id(tensor)])

        def include_more() -> None:
            with recorder.outside():
                own, watched = self._dependencies.found()
                self._own.include(own)
                self._watched.include(watched)
                if watched:
                    self._before.append(StateGuard(watched))
                if own:
                    undo.include(own)
                    self._prepare(own, stand_in)

        frames = self._frames = FrameWatch(self._dependencies, include_more)
        try:
            with undo.undone():
                self._prepare(self._own, stand_in)
                with frames.watching(), recorder.mode.wrapped_by(frames.paused):
                    yield undo
            stand_ins = set(map(id, self._stand_ins.values()))
            undo.changes = [change for change in undo.changes if id(change[1]) not in stand_ins]
        finally:
            self._stand_ins.clear()
            self._frames = None

    def _prepare(self, reach: Reach, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        if any(map(torch.nn.parameter.is_lazy, tensors_in(reach))):
            raise Untraceable("a lazy module has no weights yet")
        if reach.iterators:
            raise NeedsValues(
                f"{reach.iterators[0]!r} is an iterator or an open file, which tracing would advance,"
            )
        for table in reach.dicts:
            for key, value in list(items_of(table)):
                if issubclass(type(value), torch.Tensor) and value.is_meta:
                    if id(value) not in self._stand_ins:
                        self._stand_ins[id(value)] = stand_in(value)
                    table[key] = self._stand_ins[id(value)]

    def undoable(self) -> Reach:
        """What a trace's changes are undone in. Ask before `guard`, which adds the libraries' state."""
        (reach := Reach()).include(self._own)
        return reach

    def guard(self, replaced: Sequence[Binding]) -> StateGuard:
        self._dependencies.finish()
        for more in (self._watched, *self._dependencies.found()):
            self._own.include(more)
        return StateGuard(self._own, replaced)
