"""Runs a module's steps, its `forward` and its own methods within the budget."""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import snugfit
from snugfit.plugin import Sealed
from snugfit_lightning import _metrics
from snugfit_lightning._batch_index import BatchIndex
from snugfit_lightning._hiding import Hidden, replaced
from snugfit_lightning._later import filled
from snugfit_lightning._step import traceable

STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _Asking(threading.local):
    is_plain = False
    """The plugin itself is calling `snugfit.fit`, and wants what any module would get."""


ASKING = _Asking()


def fit_plainly(module: Any, options: Mapping[str, Any]) -> Any:
    try:
        ASKING.is_plain = True
        return snugfit.fit(module, **options)
    finally:
        ASKING.is_plain = False


class Calls(Sealed):
    steps_have_own_window = True

    def __init__(self, module: Any, base: Any, options: Mapping[str, Any]) -> None:
        self.module, self.base, self.options = module, base, dict(options)
        self.windows = [fit_plainly(module, options)]
        """The first is for `forward` and the last for the steps, as `outputs` names fields of the former."""
        if options["outputs"] is not None and self.steps_have_own_window:
            self.windows.append(fit_plainly(module, {**options, "outputs": None}))
        self._hidden, self._lock, self._is_busy = Hidden(module, base), threading.RLock(), False
        self._indices: dict[Any, BatchIndex] = {}
        self._has_warned = False

    @property
    def fitted(self) -> Any:
        return self.windows[0]

    def prepare(self) -> None:
        """Before each call."""

    def attach(self, trainer: Any) -> None:
        """A trainer is about to run the module."""
        names = {each.__name__ for each in type(trainer.strategy).__mro__}
        if "DeepSpeedStrategy" in names or names.isdisjoint({"SingleDeviceStrategy", "DDPStrategy"}):
            raise snugfit.SnugfitError(
                f"A fitted LightningModule runs on one device or under DDP, but the trainer has a "
                f'{type(trainer.strategy).__name__}. Use strategy="ddp". With a device_budget, snugfit then '
                "shards the weights, gradients and optimizer state over the ranks."
            )

    def hook(self, name: str) -> Callable[..., Any] | None:
        """What to run in place of one of Lightning's methods. It is given that method, and the arguments."""
        return None

    def outside_a_step(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """`__call__`, `plan`, or a method such as `generate`."""
        with self._outside_a_step():
            return getattr(self.fitted, name)(*args, **kwargs)

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function` is what `forward` was when it was looked up. A library may have wrapped it since."""
        with self._outside_a_step():
            return self._budgeted(self.fitted, function)(*args, **kwargs)

    def _budgeted(self, fitted: Any, function: Callable[..., Any]) -> Any:
        """A fitted module budgets whatever its `forward` is at the moment that it is looked up."""
        with self._lock, replaced([(vars(self.module), "forward", function)]):
            return fitted.forward

    @contextmanager
    def _outside_a_step(self) -> Iterator[None]:
        self.prepare()
        with ExitStack() as stack:
            if self.module._trainer is not None:
                stack.enter_context(self._lock)
                if self.module._trainer is not self._hidden.trainer:
                    stack.enter_context(self._hidden.without_trainer())
            yield

    def step(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(self.module, name)
        if self._is_busy:
            return function(*args, **kwargs)
        is_manual = name == "training_step" and not self.module.automatic_optimization
        if is_manual or (args and isinstance(args[0], Iterator)):
            cause = "optimizes manually" if is_manual else "takes its own batches"
            self._warn_of_modules(function, f"{name} {cause}")
            self.prepare()
            with self._by_modules():
                return function(*args, **kwargs)
        if args[1:] and type(args[1]) is int:
            if (key := getattr(function, "__func__", function)) not in self._indices:
                self._indices[key] = BatchIndex(self.module, self.base, function)
            args = (args[0], self._indices[key].stand_in(args[1]), *args[2:])
        return self._call(name, function, args, kwargs)

    def _call(self, kind: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.prepare()
        hidden = self._hidden
        with self._lock:
            fitted = self._budgeted(self.windows[-1], traceable(hidden, kind, function))
            with hidden.without_trainer():
                values = hidden.values(kind)
                if not self.module.automatic_optimization:  # A trace is kept for each toggled optimizer.
                    values[()] = bytes(each.requires_grad for each in self.module.parameters())
                try:
                    self._is_busy = True
                    with hidden.without_state():
                        result, postponed = fitted(*args, trainer=values, **kwargs)
                finally:
                    self._is_busy = False
            for each in postponed:
                each.run()
            hidden.fill_module()
            return filled(result)

    @contextmanager
    def _by_modules(self) -> Iterator[None]:
        """The step's own Python runs as it is, and each outermost module that it calls is a fitted call."""
        metrics = [each for each in self.module.modules() if _metrics.is_metric(each)]
        left_out = {id(part) for each in metrics for part in each.modules()}
        stack = ExitStack()

        def call(kind: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            stack.close()
            try:
                return self._call(kind, forward, args, kwargs)
            finally:
                stack.enter_context(replaced(changes))

        changes = [
            (
                vars(each),
                "forward",
                functools.wraps(each.forward)(functools.partial(call, name or "forward", each.forward)),
            )
            for name, each in self.module.named_modules()
            if id(each) not in left_out and not _metrics.is_collection(each) and _has_weights(each)
        ]
        with stack:
            stack.enter_context(replaced(changes))
            yield

    def _warn_of_modules(self, step: Any, cause: str) -> None:
        """At the step's own definition: no line of the user's is running."""
        if not self._has_warned:
            self._has_warned, code = True, getattr(inspect.unwrap(step), "__code__", None)
            warnings.warn_explicit(
                f"{cause}, so snugfit gives the budget to each module that it calls, and does not count what "
                "it computes between them. Compute a large loss inside a module's forward.",
                UserWarning,
                *((code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)),
            )


def _has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None
