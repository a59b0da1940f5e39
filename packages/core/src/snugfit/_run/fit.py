"""`snugfit.fit`, and the runtime of what it returns."""

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit._call.call import Call, check_module
from snugfit._call.capture import Gap
from snugfit._errors import SnugfitError
from snugfit._journal.journal import Journal, note_holder
from snugfit._plan.budgets import Budget, HostBudget
from snugfit._plan.choice import Chooser
from snugfit._plan.report import Plan
from snugfit._plan.traces import Trace
from snugfit._python.objects import Sealed
from snugfit._registry import absent_note, ask, first_answer
from snugfit._run.fitter import Fitter
from snugfit._run.outputs import Selecting, parse_outputs
from snugfit._run.wrappers import FittedFunction, Runtime, unwrapped, window_onto
from snugfit._whole_device import DeviceOptions


def fit(
    model: Any,
    budget: int | float | str = "auto",
    *,
    outputs: Sequence[str] | None = None,
    fuse: bool | None = None,
    compile: bool = False,
    device_budget: int | float | str | None = None,
    host_budget: int | float | str = "auto",
    device: torch.device | str | int | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    dtype: torch.dtype | None = None,
    max_grad_norm: float | None = None,
    mesh: Any = None,
    data_parallel: bool | int | str | Sequence[int | str] = False,
) -> Any:
    """`model`, made to run within `budget` with the same results. It plans on its first call.

    `budget` bounds the bytes that a call allocates on its device: outputs count, weights and inputs do
    not. It is a size such as "3GiB", "auto" for what is free, or "min". A call that cannot fit raises
    `BudgetError` before it runs.

    `outputs` names the fields of the result to compute. `fuse` asks for fused kernels: None where the
    budget binds, True always, False never. `compile` also runs Inductor. Up to `host_budget` may wait on
    the host.

    With `device_budget`, `device` or `optimizer`, snugfit answers for all that the model keeps on the device,
    and moves weights, gradients and optimizer state to the host as needed. `device_budget` is then "auto"
    unless it is given. `optimizer` is changed in place; with none, the model is frozen. `dtype` is the one to
    compute in, and `max_grad_norm` clips each step by the global norm.

    With a `mesh`, every rank makes this call, and `device_budget` is for each. The parameters become
    DTensors. All ranks are given the same inputs and share the work on them, except along the axes that are
    `data_parallel`: there each has a batch of its own, and gradients are averaged.

    A list of modules and functions gives a tuple of fitted ones. They share one `device_budget`, and one that
    another calls is part of that call. A dict of frozen modules gives a mapping of fitted ones that take
    turns: each has the whole `device_budget` while it runs.

    Through plugins, `model` may also be a trainer, a diffusers pipeline or a `LightningModule`.
    """
    given = {
        name: value for name, value in locals().items() if name not in ("model", "mesh", "data_parallel")
    }
    if not isinstance(fuse, bool | None) or not isinstance(compile, bool):
        raise TypeError(
            f"fuse must be True, False or None and compile a bool, but got {fuse!r} and {compile!r}."
        )
    runtime: Runtime = FitRuntime(
        FitOptions(Budget.parse(budget), parse_outputs(outputs), fuse, compile, HostBudget.parse(host_budget))
    )
    model = unfitted(model)[0]  # Fitting a fitted model again replaces its options.
    if mesh is not None:
        check_module(model)
        given["device_budget"] = "auto" if device_budget is None else device_budget
        owner = window_onto(model, runtime)
        return ask("snugfit_fit_mesh", model=owner, mesh=mesh, data_parallel=data_parallel, options=given)
    if data_parallel is not False:
        raise ValueError("data_parallel needs a mesh.")
    if (answer := first_answer("snugfit_fit_object", target=model, options=given)) is not None:
        note_holder(answer)
        return answer
    is_group = isinstance(model, list | tuple)
    members = [unfitted(each)[0] for each in model] if is_group else [model]
    _check_callable(members)
    modules = [each for each in members if isinstance(each, torch.nn.Module)]
    if device_budget is not None or device is not None or optimizer is not None:
        device_budget = "auto" if device_budget is None else device_budget
        options = DeviceOptions(optimizer, device_budget, host_budget, dtype, max_grad_norm)
        target = None if device is None else torch.device(device)
        owner = window_onto(_owner_of(modules, members), runtime)
        whole = ask("snugfit_fit_device", model=owner, device=target, **vars(options))
        if not is_group:
            return whole
        if (shared := unwrapped(whole)[1]) is None:
            raise SnugfitError("The plugin that answers snugfit_fit_device cannot fit a list of models.")
        runtime = shared
    elif dtype is not None or max_grad_norm is not None:
        raise ValueError("dtype and max_grad_norm need a device_budget, a device or an optimizer.")
    fitted = [
        window_onto(each, runtime) if isinstance(each, torch.nn.Module) else FittedFunction(each, runtime)
        for each in members
    ]
    return tuple(fitted) if is_group else fitted[0]


def _check_callable(members: Sequence[object]) -> None:
    found = [type(each).__name__ for each in members if not callable(each)] if members else ["an empty list"]
    if found:
        raise TypeError(
            "model must be a module, another callable, a list of those, or an object that a plugin fits, "
            f"such as a trainer, but got {found[0]}. `snugfit plugins` lists those installed.{absent_note()}"
        )


def _owner_of(modules: Sequence[torch.nn.Module], members: Sequence[object]) -> torch.nn.Module:
    """The module that has all the weights."""
    if not modules:
        raise TypeError(
            "With device_budget, device or optimizer, model must be the nn.Module that has the weights, "
            f"but got {type(members[0]).__name__}. Pass both, as in snugfit.fit([module, function], ...)."
        )
    return torch.nn.ModuleList(modules) if modules[1:] else modules[0]


# Pickles name the function by this path.
fit.__module__ = "snugfit"


@dataclass(frozen=True)
class FitOptions:
    budget: Budget = field(default_factory=lambda: Budget.parse("auto"))
    outputs: tuple[str, ...] | None = None
    fuse: bool | None = None
    compile: bool = False
    host_budget: HostBudget = field(default_factory=lambda: HostBudget.parse("auto"))
    journal: Journal | None = field(default=None, compare=False)
    """Given where several runtimes serve one model in turn."""


class FitRuntime(Sealed):
    """The runtime of what `fit` returns. `offload` has one inside its own."""

    def __init__(self, options: FitOptions, chooser: Chooser | None = None) -> None:
        self.options, self.journal = options, options.journal or Journal()
        host_bytes = functools.cache(
            options.host_budget.for_activations
        )  # What is free changes all the time.
        chooser = chooser or Chooser(options.budget, options.fuse, options.compile, host_bytes)
        self._fitter, self._gaps = Fitter(chooser, self.journal), dict[str, Gap | None]()

    def call_of(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        outputs = self.options.outputs
        return Call(function if outputs is None else Selecting(function, outputs), args, kwargs)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._fitter.is_bypassed:
            return function(*args, **kwargs)
        call = self._fitter.net.attempt(functools.partial(self.call_of, function, args, kwargs))
        return function(*args, **kwargs) if call is None else self._fitter.call(call)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Plan:
        return self._fitter.plan(self.call_of(function, args, kwargs))

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        """`decode` is fitted whole. `generate` needs data as it goes, so it is fitted module by module."""
        if self._fitter.is_bypassed:
            return method(*args, **kwargs)
        call = Call(method, args, kwargs)
        if not call.tensors:
            # It is most likely housekeeping, such as saving, which must not be run twice.
            return self._fitter.by_modules(call, "it is given no tensor")
        name = method.__name__
        if name not in self._gaps:
            self._gaps[name] = self._fitter.net.attempt(functools.partial(self._gap_in, call))
        if (gap := self._gaps[name]) is None:
            return self._fitter.call(call)
        self._fitter.warner.about_method(name, gap)
        return self._fitter.by_modules(call, str(gap))

    def _gap_in(self, call: Call) -> Gap | None:
        try:
            return self._fitter.trace(call).capture.gap
        except SnugfitError as error:  # Such as a sampling loop that is too long for one graph.
            return Gap(str(error).partition(". ")[0], "", resumable=False)

    def trace(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
        return self._fitter.trace(self.call_of(function, args, kwargs))

    def trace_first(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
        return self._fitter.trace_first(self.call_of(function, args, kwargs))

    def trace_whole(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
        return self._fitter.trace_whole(self.call_of(function, args, kwargs))

    @property
    def is_bypassed(self) -> bool:
        return self._fitter.is_bypassed

    def attribute(self, wrapper: Any, name: str) -> None:
        return None

    def remake(self) -> tuple[Callable[..., Any], object]:
        """A pickle is a call of the public `fit`, with no plan, so it opens in every later version."""
        own = self.options
        return functools.partial(
            fit, outputs=own.outputs, fuse=own.fuse, compile=own.compile, host_budget=own.host_budget.given
        ), own.budget.given


def unfitted(model: Any) -> tuple[Any, FitOptions | None]:
    """What `fit` was given, if it made `model`."""
    model, runtime = unwrapped(model)
    if not isinstance(runtime, FitRuntime | None):
        raise SnugfitError(
            "The model is sharded or offloaded already. Give all the options to one call of snugfit.fit."
        )
    return model, None if runtime is None else runtime.options
