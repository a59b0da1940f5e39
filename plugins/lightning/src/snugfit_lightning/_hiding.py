"""Keeps what changes at every step out of the module while snugfit traces it or checks its guards."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from snugfit.plugin import Sealed, run_untraced
from snugfit_lightning import _metrics
from snugfit_lightning._later import Later, filled

Path = tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]
"""Operations that lead from `Hidden.world` to a value, each with its other arguments."""
Place = tuple[Any, ...]
"""The name of an attribute that is a list, or that of a dict and the key of a list in it."""

_ABSENT = object()
_PLAIN = (type(None), int, str, torch.device, torch.dtype)
_ONLY_READ = ("optimizers", "lr_schedulers", "get_last_lr")


@contextmanager
def replaced(changes: list[tuple[dict[Any, Any], Any, Any]]) -> Iterator[None]:
    """Each is a table, a key and a value. An entry that is assigned meanwhile keeps its new value."""
    before = [table.get(key, _ABSENT) for table, key, _ in changes]
    try:
        for table, key, value in changes:
            table[key] = value
        yield
    finally:
        for (table, key, value), old in zip(changes, before, strict=True):
            if table.get(key, _ABSENT) is value:
                table.pop(key) if old is _ABSENT else table.update({key: old})


class RunningStep(Protocol):
    kind: str
    values: dict[Path, Any]
    has_caught_up: bool

    def postpone(self, target: Any, name: Any, args: Any, kwargs: Any) -> Any: ...

    def postpone_log(self, target: Any, name: str, /, *args: Any, **kwargs: Any) -> None: ...

    def postpone_addition(self, collector: Any, name: str, value: Any) -> None: ...

    def count_added(self, collector: Any) -> int: ...

    def run_metric(self, call: Any) -> None: ...

    def catch_up(self, reason: str) -> None: ...


class Hidden(Sealed):
    """The trainer, the metrics' counts, and the lists in which steps collect their outputs."""

    def __init__(self, module: Any, base: Any) -> None:
        self.module, self.base = module, base
        self.step: RunningStep | None = None
        self._collectors: dict[Place, Collector] = {}
        self.world = SimpleNamespace(collectors=self._collectors)
        self.read: dict[str, dict[Path, None]] = {}
        """For each kind of step, the trainer's values that it has read."""
        self.trainer = Later(Reading(self, ((getattr, ("trainer",)),)))
        self.metrics: list[Any] = []
        self._states: list[tuple[Any, dict[str, Any]]] = []
        self._grown: list[list[Any]] = []
        """Those that the latest step has made, or has added to directly."""

    def parts(self) -> list[Any]:
        return [each for each in self.module.modules() if isinstance(each, self.base)]

    def look(self, path: Path) -> Any:
        value = self.world
        for operation, args in path:
            value = operation(value, *args)
        return value

    def values(self, kind: str) -> dict[Path, Any]:
        """They are an argument of the step, so a trace serves only while they are the same."""
        found: dict[Path, Any] = {}
        for path in self.read.setdefault(kind, {}):
            found[path] = Ellipsis
            with suppress(Exception):  # A step that reads it now gets the error itself.
                found[path] = value if isinstance(value := self.look(path), (*_PLAIN, float)) else Ellipsis
        return found

    @contextmanager
    def without_trainer(self) -> Iterator[None]:
        world = self.world
        vars(world).update(trainer=self.module._trainer, _fabric=None)
        world.optimizers = partial(self.base.optimizers, world)
        world.lr_schedulers = partial(self.base.lr_schedulers, world)
        parts = [vars(each) for each in self.parts() if each._trainer is not None]
        stand_ins = {"_trainer": self.trainer, "_metric_attributes": None, "_param_requires_grad_state": None}
        with replaced([(own, *each) for own in parts for each in stand_ins.items()]):
            yield

    @contextmanager
    def without_state(self) -> Iterator[None]:
        """A list counts as a collector once a step has made it longer."""
        lists = {place: (table, table[place[-1]]) for place, table in self._lists()}
        lengths = {place: len(items) for place, (_, items) in lists.items()}
        changes = []
        for place in lists.keys() & self._collectors.keys():
            table, self._collectors[place].items = lists[place]
            changes.append((table, place[-1], self._collectors[place].stand_in))
        modules = self.module.modules()
        self.metrics = [each for each in modules if _metrics.is_metric(each) or _metrics.is_collection(each)]
        try:
            self._hide_metrics()
            with replaced(changes):
                yield
        finally:
            self._show_metrics()
        for place, table in self._lists():
            items = table[place[-1]]
            if place not in lists or lists[place][1] is not items:
                self._grown.append(items)
            elif len(items) > lengths[place] and place not in self._collectors:
                self._collectors[place] = Collector(self, place)
                self._grown.append(items)

    def fill_module(self) -> None:
        """Once the postponed calls have run, their results replace the stand-ins that the step stored."""
        own = vars(self.module)
        own.update({name: filled(value) for name, value in own.items() if type(value) is Later})
        while self._grown:
            items = self._grown.pop()
            items[:] = filled(items)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Only after a gap."""
        parts = [vars(each) for each in self.parts() if each._trainer is self.trainer]
        self._show_metrics()
        try:
            with replaced([(own, "_trainer", self.world.trainer) for own in parts]):
                yield
        finally:
            self._hide_metrics()

    def _hide_metrics(self) -> None:
        self._states = [
            (each, _metrics.hide_state(each)) for each in self.metrics if _metrics.is_metric(each)
        ]

    def _show_metrics(self) -> None:
        while self._states:
            _metrics.show_state(*self._states.pop())

    def _lists(self) -> Iterator[tuple[Place, dict[Any, Any]]]:
        own = vars(self.module)
        for name, value in own.items():
            if type(value) is list:
                yield (name,), own
            elif issubclass(type(value), dict) and not name.startswith("_hparams"):
                yield from (((name, key), value) for key, each in value.items() if type(each) is list)


class Reading:
    """Something of the trainer's. A plain value is given as it is, and is watched from then on."""

    def __init__(self, hidden: Hidden, path: Path) -> None:
        self._hidden, self._path = hidden, path

    @property
    def is_in_step(self) -> bool:
        return self._hidden.step is not None

    def value(self) -> Any:
        value, step = self._hidden.look(self._path), self._hidden.step
        if step is not None and isinstance(value, (*_PLAIN, float)):
            self._hidden.read[step.kind][self._path] = None
            return value if step.has_caught_up else step.values.get(self._path, value)
        names = ".".join(args[0] for operation, args in self._path if operation is getattr)
        reason = f"self.{names} is used (a hook such as on_train_batch_end is a better place for that)"
        run_untraced(reason, lambda: None) if step is None else step.catch_up(reason)
        return value

    def derive(self, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        step, names = self._hidden.step, [args[0] for each, args in self._path if each is getattr]
        logs = operation is operator.call and "logger" in names[:-1] and names[-1].startswith(("log", "add_"))
        if step is not None and logs:
            return step.postpone_log(Later(self), "__call__", *args, **kwargs)
        only_reads = operation in (getattr, operator.getitem, bool, len) or (
            operation is operator.call and names[-1] in _ONLY_READ
        )
        if (
            step is None
            or kwargs
            or not only_reads
            or any(type(each) not in (str, int, bool) for each in args)
        ):
            return operation(self.value(), *filled(args), **filled(kwargs))
        further = Reading(self._hidden, (*self._path, (operation, args)))
        # A float, such as a learning rate, changes too often to be watched if it is only logged.
        return further.value() if isinstance(self._hidden.look(further._path), _PLAIN) else Later(further)


class Collector(Sealed):
    """A list of the module's that steps add to."""

    def __init__(self, hidden: Hidden, place: Place) -> None:
        self._hidden, self._place = hidden, place
        self.items: list[Any] = []
        self.stand_in = Later(self)

    @property
    def is_in_step(self) -> bool:
        return self._hidden.step is not None

    def value(self) -> list[Any]:
        if step := self._hidden.step:
            step.catch_up(f"the step reads self.{self._place[0]}, which grows at each step")
        return self.items

    def derive(self, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (step := self._hidden.step) and operation is getattr and args[0] in ("append", "extend"):
            return partial(step.postpone_addition, self, args[0])
        if step and operation in (len, bool):  # As in a step that keeps only the first few samples.
            own: Path = (
                (getattr, ("collectors",)),
                (operator.getitem, (self._place,)),
                (getattr, ("items",)),
            )
            before, added = Reading(self._hidden, (*own, (operation, ()))).value(), step.count_added(self)
            return before + added if operation is len else before or added > 0
        return operation(self.value(), *filled(args), **filled(kwargs))

    def extend(self, items: list[Any]) -> None:
        self.items.extend(items)
