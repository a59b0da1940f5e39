"""The function that snugfit fits: one step, whose calls of `log` and of metrics wait until it has run.

They come back with the result as plain data, so a plan that is replayed makes them again with new tensors.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from snugfit.plugin import run_untraced
from snugfit_lightning import _metrics
from snugfit_lightning._hiding import Hidden, Path, Reading, replaced
from snugfit_lightning._later import ARITHMETIC, Later, copied, filled, mapped, with_tensors

# What is often done to a metric's value on its way to `log`.
_HARMLESS = ("item", "detach", "cpu", "float", "mean", "sum")


class Postponed:
    """`target.name(*args, **kwargs)`, or `name(target, ...)` if `name` is a function."""

    def __init__(self, hidden: Hidden, target: Any, name: Any, args: Any, kwargs: Any) -> None:
        self.hidden, self.target, self.name, self.args, self.kwargs = hidden, target, name, args, kwargs
        self.is_metric = type(target) is not Later and any(target is each for each in hidden.metrics)
        self.is_done, self.result = False, None
        self.modes = torch.is_grad_enabled(), [_autocast_of(each) for each in ("cpu", "cuda")]

    def run(self) -> None:
        if self.is_done:
            return
        target, args, kwargs = filled((self.target, self.args, self.kwargs))
        call = getattr(target, self.name) if type(self.name) is str else functools.partial(self.name, target)
        with ExitStack() as modes:
            modes.enter_context(torch.set_grad_enabled(self.modes[0]))
            for device, dtype in self.modes[1]:
                if _autocast_of(device) != (device, dtype):
                    modes.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            self.result = call(*args, **kwargs)
        self.is_done, self.args, self.kwargs = True, (), {}

    @property
    def is_in_step(self) -> bool:
        return self.hidden.step is not None

    def value(self) -> Any:
        if self.is_metric and not self.is_done and (step := self.hidden.step):
            step.run_metric(self)
        self.run()
        return self.result

    def derive(self, operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_simple = all(type(each) in (int, float, str, Later) for each in args) and not kwargs
        is_harmless = operation in (*ARITHMETIC, operator.getitem, operator.call) or (
            operation is getattr and args[0] in _HARMLESS
        )
        if is_simple and is_harmless and not self.is_done and (step := self.hidden.step):
            return Later(step.postpone(Later(self), operation, args, {}))
        return operation(self.value(), *filled(args), **filled(kwargs))


def _autocast_of(device: str) -> tuple[str, torch.dtype | None]:
    return device, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


class Step:
    """One run of a step's Python, traced or not."""

    def __init__(self, hidden: Hidden, kind: str, values: dict[Path, Any]) -> None:
        self.hidden, self.kind, self.values = hidden, kind, values
        self.calls: list[Postponed] = []
        self.has_caught_up = False
        """After that, `values` may be out of date."""
        self._overrides = ExitStack()

    def postpone(self, target: Any, name: Any, args: Any, kwargs: Any) -> Postponed:
        self.calls.append(Postponed(self.hidden, target, name, args, kwargs))
        return self.calls[-1]

    def postpone_log(self, target: Any, name: str, /, *args: Any, **kwargs: Any) -> None:
        self.postpone(target, name, *copied(with_tensors(torch.Tensor.detach, (args, kwargs))))

    def postpone_addition(self, collector: Any, name: str, value: Any) -> None:
        self.postpone(collector, "extend", ([value] if name == "append" else list(value),), {})

    def count_added(self, collector: Any) -> int:
        return sum(len(each.args[0]) for each in self.calls if each.target is collector and not each.is_done)

    def catch_up(self, reason: str) -> None:
        """Makes every call that waits, at the price of a gap."""
        run_untraced(reason, self._run_all)
        self.has_caught_up = True

    def _run_all(self) -> None:
        with self._as_it_was(), self.hidden.shown():
            for call in self.calls:
                call.run()

    def _call_metric(self, metric: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = filled((args, kwargs))
        call = self.postpone(metric, name, _metrics.with_labels(metric, args), kwargs)
        if _metrics.is_worth_tracing(metric, [*call.args, *kwargs.values()]) and self._can_trace(call):
            return call.value()
        call.args, call.kwargs = copied((call.args, kwargs))
        return Later(call) if name in ("forward", "compute") else None

    def _can_trace(self, call: Postponed) -> bool:
        """Not before an earlier call that updates or logs the same metric."""
        waiting = [each for each in self.calls[: self.calls.index(call)] if not each.is_done]
        used: list[Any] = []
        mapped(
            used.append,
            [(each.target if each.is_metric else None, each.args, each.kwargs) for each in waiting],
        )
        if any(issubclass(type(each), torch.nn.Module) and call.target in each.modules() for each in used):
            return False
        return call.name in ("forward", "update") and _metrics.runs_while_hidden(call.target)

    def run_metric(self, call: Postponed) -> None:
        """The step needs its value."""
        if self._can_trace(call):
            with self._as_it_was():
                call.run()
        else:
            self.catch_up(f"the step computes with the value of a {type(call.target).__name__}")

    def _override(self) -> None:
        hidden, changes = self.hidden, list[tuple[dict[Any, Any], Any, Any]]()
        for part in (each for each in hidden.parts() if each._trainer is hidden.trainer):
            for name in ("log", "log_dict", "print"):
                changes.append((vars(part), name, functools.partial(self.postpone_log, part, name)))
            for name in ("optimizers", "lr_schedulers"):
                changes.append((vars(part), name, Later(Reading(hidden, ((getattr, (name,)),)))))
        for metric in hidden.metrics:
            for name in _metrics.METHODS:
                changes.append((vars(metric), name, functools.partial(self._call_metric, metric, name)))
        self._overrides.enter_context(replaced(changes))

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        try:
            self._overrides.close()
            self.hidden.step = None
            yield
        finally:
            self.hidden.step = self
            self._override()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[Postponed]]:
        try:
            self.hidden.step = self
            self._override()
            result = function(*args, **kwargs)
            filled(result.get("loss") if type(result) is dict else result if type(result) is Later else None)
            calls = [each for each in self.calls if not each.is_done]
            for call in (each for each in calls if each.is_metric):  # No gradient will come through these.
                call.args, call.kwargs = with_tensors(torch.Tensor.detach, (call.args, call.kwargs))
            return result, calls
        finally:
            self.hidden.step, self.calls = None, []
            self._overrides.close()


def traceable(hidden: Hidden, kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def step(*args: Any, trainer: dict[Path, Any], **kwargs: Any) -> tuple[Any, list[Postponed]]:
        return Step(hidden, kind, trainer).run(function, args, kwargs)

    step.__name__ = kind  # For the report. Offloading also learns the order of the weights by this name.
    return step
