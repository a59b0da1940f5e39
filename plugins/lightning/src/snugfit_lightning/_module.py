"""What `snugfit.fit` returns for a `LightningModule`: a window onto it that a trainer can run."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

import snugfit
from snugfit_lightning._calls import ASKING, STEPS, Calls
from snugfit_lightning._device import DeviceCalls

_OWN = {"plan", "__call__", "__reduce_ex__", "__deepcopy__", "_fitted_calls", "_redirection"}


def fit_module(target: Any, base: Any, options: Mapping[str, Any]) -> Any:
    if ASKING.is_plain:
        return None
    if type(target) is FittedLightningModule:  # Fitting it again replaces its options.
        if isinstance(earlier := target._fitted_calls, DeviceCalls):
            earlier.fitted.release_device()
        target = earlier.module
    has_device = any(options[name] is not None for name in ("device_budget", "device", "optimizer"))
    return FittedLightningModule((DeviceCalls if has_device else Calls)(target, base, options))


class FittedLightningModule(torch.nn.Module):
    """Every attribute is the module's, `__class__` included. Lightning's hooks run on the module itself."""

    __slots__ = ("_fitted_calls", "_fitted_parts", "_redirection")
    _fitted_calls: Calls
    _redirection: Callable[..., Any] | None
    """DDP reaches a step through `forward`, which Lightning replaces for a moment."""

    def __init__(self, calls: Calls) -> None:
        object.__setattr__(self, "__dict__", vars(calls.module))
        object.__setattr__(self, "_fitted_calls", calls)
        object.__setattr__(self, "_fitted_parts", calls.windows)  # Where `snugfit.report` finds them.
        object.__setattr__(self, "_redirection", None)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._redirection is not None:
            return self._redirection(*args, **kwargs)
        return self._fitted_calls.outside_a_step("__call__", *args, **kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Any:
        """What a call of `forward` with these arguments would do."""
        return self._fitted_calls.outside_a_step("plan", *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        calls = self._fitted_calls
        if isinstance(calls, DeviceCalls):
            if name in ("offload_plan", "release_device"):
                return getattr(calls.fitted, name)
            if name == "_ddp_params_and_buffers_to_ignore":  # snugfit gives all ranks the first one's.
                return {each for each, _ in (*calls.module.named_parameters(), *calls.module.named_buffers())}
        value = getattr(calls.module, name)
        is_method = inspect.ismethod(value) and value.__self__ is calls.module
        if not (is_method or (name in ("forward", *STEPS) and callable(value))):
            return value
        function = _runner(self, name, value)

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return self if result is calls.module else result

        if hasattr(value, "__wrapped__"):  # Lightning looks through one wrapper for a hook's signature.
            method.__wrapped__ = value.__wrapped__
        return method

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fitted_calls.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        calls = self._fitted_calls
        if name == "forward" and self._redirection is not None:
            object.__setattr__(self, "_redirection", None)
        elif name == "forward" and "_ForwardRedirection" in getattr(value, "__qualname__", ""):
            object.__setattr__(self, "_redirection", value)
        else:
            setattr(calls.module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._fitted_calls.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._fitted_calls.module), "plan"})

    def __repr__(self) -> str:
        return repr(self._fitted_calls.module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return functools.partial(snugfit.fit, **self._fitted_calls.options), (self._fitted_calls.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module, options = copy.deepcopy((self._fitted_calls.module, self._fitted_calls.options), memo)
        return snugfit.fit(module, **options)


def _runner(window: FittedLightningModule, name: str, method: Any) -> Callable[..., Any]:
    calls = window._fitted_calls
    if name in STEPS:
        return functools.partial(calls.step, name)
    if name == "configure_callbacks":  # The first hook of each run.
        return functools.partial(_after_attaching, calls, method)
    if hook := calls.hook(name):
        return functools.partial(hook, method)
    if name == "forward":
        return functools.partial(calls.forward, method)
    is_users = not name.startswith("_") and not hasattr(calls.base, name)
    return functools.partial(calls.outside_a_step, name) if is_users else method


def _after_attaching(calls: Calls, method: Any) -> Any:
    if calls.module._trainer is not None:
        calls.attach(calls.module._trainer)
    return method()
