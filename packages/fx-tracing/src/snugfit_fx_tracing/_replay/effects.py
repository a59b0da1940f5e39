"""Undoes what tracing did to Python objects, and does it again, with real tensors, on every call."""

import builtins
import logging
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from operator import is_
from typing import Any

import numpy as np

from snugfit.internal.calls import ThreadPatch, objects
from snugfit.internal.sizes import followed, late_names
from snugfit_fx_tracing._guards.reach import Binding, Reach
from snugfit_fx_tracing._guards.replaced import KINDS
from snugfit_fx_tracing._guards.state import Change, Snapshot
from snugfit_fx_tracing._provenance import Author, author_of
from snugfit_fx_tracing._references import hides_a_symbol
from snugfit_fx_tracing._replay.messages import filled
from snugfit_fx_tracing._replay.template import TemplateReader, TemplateWriter, outputs_in

_PRINT, _LOG = ThreadPatch(builtins, "print"), ThreadPatch(logging.Logger, "_log")
_writing = lru_cache(maxsize=8)(lambda stream: ThreadPatch(stream, "write"))


class Undo:
    """After `undone()` ends, the model and the arguments are as they were, and the changes are listed."""

    def __init__(self, reach: Reach, arguments: Sequence[Any]) -> None:
        self._snapshots = [Snapshot(reach)]
        self._arguments = [(value, objects.read(value)) for value in arguments]
        self._random_before = _random_state()
        self.changes: list[Change] = []
        self.printed: list[tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]] = []
        self.random_after: tuple[Any, Any] | None = None

    @property
    def gap(self) -> str | None:
        return next((each.gap for each in self._snapshots if each.gap), None)

    def is_argument(self, container: Any) -> bool:
        return any(each is container for each, _ in self._arguments)

    def include(self, reach: Reach) -> None:
        """State that the trace has not been able to touch so far."""
        self._snapshots.append(Snapshot(reach))

    @contextmanager
    def undone(self) -> Iterator[None]:
        try:
            with _PRINT.handled_by(self._print), ExitStack() as stack:
                if followed():
                    stack.enter_context(_LOG.handled_by(self._log))
                for stream in (each for each in (sys.stdout, sys.stderr) if hasattr(each, "__dict__")):
                    stack.enter_context(_writing(stream).handled_by(partial(self._write, stream)))
                yield
        finally:
            try:
                self.restore_all()
            except BaseException:  # An interrupt would leave tensors with no data in the model.
                self.restore_all()
                raise

    def restore_all(self) -> None:
        """With Python's and NumPy's RNG state."""
        self.restore()
        before, after = self._random_before, _random_state()
        if after[0] != before[0] or not all(map(np.array_equal, after[1], before[1])):
            self.random_after = after
            _set_random_state(before)

    def restore(self) -> None:
        self.changes = [change for each in reversed(self._snapshots) for change in each.undo()]
        for value, before in self._arguments:
            after = objects.read(value)
            same = after[:2] == before[:2] and len(after.values) == len(before.values)
            if not (same and all(map(is_, after.values, before.values))):
                self.changes.append((value, after))
                objects.write(value, before)

    def _print(self, original: Any, *values: Any, sep: str | None = " ", **options: Any) -> None:
        if not hides_a_symbol(values, lambda _: None):
            values = ((" " if sep is None else sep).join(map(str, values)),)
        self.printed.append((_print, values, {"sep": sep, **options}))

    def _write(self, stream: Any, original: Any, text: Any) -> Any:
        """The user's own are replayed. A library's, such as a warning, are meant to be seen once."""
        caller = sys._getframe(2)
        if type(text) is not str or author_of(caller.f_code, caller.f_globals) is not Author.USER:
            return original(text)
        self.printed.append((_print, (text,), {"end": "", "file": stream}))
        return len(text)

    def _log(
        self, original: Any, logger: logging.Logger, level: int, text: Any, args: Any, **options: Any
    ) -> None:
        """With symbols. A number that was read for it has a value only as the call runs."""
        is_torchs = logger.name.partition(".")[0] == "torch"  # It speaks of the symbols.
        if not is_torchs and (symbols := followed()) and late_names(" ".join(symbols.named)):
            self.printed.append((logger.log, (level, text, *args), options))


def _print(*values: Any, **options: Any) -> None:
    print(*values, **options)


class Effects:
    def __init__(self, undo: Undo, writer: TemplateWriter) -> None:
        self._printed = [(write, writer.describe(values), options) for write, values, options in undo.printed]
        self._random = undo.random_after
        self._assignments = [
            (at, writer.describe(new)) for at, new in undo.changes if isinstance(at, Binding)
        ]
        self._refills = [
            (writer.describe(at), writer.describe_contents(new))
            for at, new in undo.changes
            if not isinstance(at, Binding)
        ]
        refilled = (at for at, _ in undo.changes if not isinstance(at, Binding))
        pairs = zip(refilled, self._refills, strict=True)
        self.in_arguments = {n for at, (_, new) in pairs if undo.is_argument(at) for n in outputs_in(new)}
        """The graph's outputs that the call stores there."""

    def replaced(self, writer: TemplateWriter) -> list[Binding]:
        """Those that hold a container that the call drops, and has neither changed nor kept elsewhere."""
        used = writer.kept | {id(at.owner) for at, _ in self._assignments}
        return [at for at, _ in self._assignments if type(at.get()) in KINDS and id(at.get()) not in used]

    def stored(self, names: Mapping[int, str], returned: set[int]) -> dict[str, set[int]]:
        """The graph's outputs that the call stores and does not return, by the name of where they go."""

        def name_of(owner: Any, *key: object) -> str:
            path = ".".join(filter(None, (names.get(id(owner), ""), *map(str, key))))
            return repr(path) if path else "an argument"

        places = [(name_of(at.owner, at.name), value) for at, value in self._assignments]
        found: dict[str, set[int]] = {}
        for name, value in (*places, *((name_of(at), new) for at, new in self._refills)):
            if outputs := outputs_in(value) - returned:
                found.setdefault(name, set()).update(outputs)
        return found

    def __bool__(self) -> bool:
        return bool(self._assignments or self._refills or self._printed or self._random)

    def apply(self, reader: TemplateReader) -> None:
        for binding, value in self._assignments:
            binding.set(reader.fill(value))
        for container, contents in self._refills:
            objects.write(reader.fill(container), reader.fill_contents(contents))
        for write, values, options in self._printed:
            write(*map(filled, reader.fill(values)), **options)
        if self._random is not None:
            _set_random_state(self._random)


def _random_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _set_random_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
