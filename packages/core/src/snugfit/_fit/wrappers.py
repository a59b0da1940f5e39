"""The objects that `fit` returns. A fitted module is a window onto the original, not a copy."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from snugfit._call.call import Call
from snugfit._call.objects import Sealed
from snugfit._errors import SnugfitError
from snugfit._fit.budgets import Budget
from snugfit._fit.choice import Chooser
from snugfit._fit.fitter import Fitter
from snugfit._fit.outputs import Selecting
from snugfit._fit.plan import Plan


@dataclass(frozen=True)
class Options:
    budget: Budget
    outputs: tuple[str, ...] | None
    fuse: bool | None
    compile: bool


class Core(Sealed):
    """What both kinds of wrapper do."""

    def __init__(self, options: Options, chooser: Chooser | None = None) -> None:
        self.options = options
        self._fitter = Fitter(chooser or Chooser(options.budget, options.fuse, options.compile))
        self._gaps: dict[str, str | None] = {}

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        outputs = self.options.outputs
        return Call(function if outputs is None else Selecting(function, outputs), args, kwargs)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._fitter.is_bypassed:
            return function(*args, **kwargs)
        call = self._fitter.net.attempt(functools.partial(self._call, function, args, kwargs))
        return function(*args, **kwargs) if call is None else self._fitter.call(call)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Plan:
        return self._fitter.plan(self._call(function, args, kwargs))

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        """`decode` is fitted whole. `generate` needs data as it goes, so it is fitted module by module."""
        if self._fitter.is_bypassed:
            return method(*args, **kwargs)
        call = Call(method, args, kwargs)
        if not call.tensors:
            # It is most likely housekeeping, such as saving, which must not be run twice.
            return self._fitter.by_modules(call)
        name = method.__name__
        if name not in self._gaps:
            self._gaps[name] = self._fitter.net.attempt(functools.partial(self._gap_in, call))
        if self._gaps[name] is None:
            return self._fitter.call(call)
        self._fitter.warn_unverified(
            f"what {name}() allocates between modules is unknown: {self._gaps[name]}"
        )
        return self._fitter.by_modules(call)

    def _gap_in(self, call: Call) -> str | None:
        try:
            gap = self._fitter.trace(call).capture.gap
        except SnugfitError as error:  # Such as a sampling loop that is too long for one graph.
            return str(error).partition(". ")[0]
        return None if gap is None else str(gap)


class FittedFunction:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._core = function, Core(options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._core.call(self.__wrapped__, args, kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do. It allocates no activations and changes nothing."""
        return self._core.plan(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return _pickled(self.__wrapped__, self._core.options)

    def __repr__(self) -> str:
        return f"snugfit.fit({self.__wrapped__!r}, budget={self._core.options.budget.given!r})"


_OWN = frozenset(
    {"plan", "__call__", "__reduce__", "__reduce_ex__", "__deepcopy__", "_fitted_core", "_fitted_model"}
)
_CONTAINER_METHODS = ("__len__", "__iter__", "__getitem__", "__setitem__", "__delitem__", "__contains__")


class FittedModule(torch.nn.Module):
    """Every attribute is the model's, `__class__` included, so `isinstance` holds as it did."""

    __slots__ = ("_fitted_core", "_fitted_model")
    _fitted_core: Core
    _fitted_model: torch.nn.Module

    def __init__(self, model: torch.nn.Module, core: Core) -> None:
        object.__setattr__(self, "__dict__", model.__dict__)
        object.__setattr__(self, "_fitted_model", model)
        object.__setattr__(self, "_fitted_core", core)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fitted_core.call(self._fitted_model, args, kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do. It allocates no activations and changes nothing."""
        return self._fitted_core.plan(self._fitted_model, args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        model, core = self._fitted_model, self._fitted_core
        value = getattr(model, name)
        if name == "forward":
            return functools.wraps(value)(lambda *args, **kwargs: core.call(value, args, kwargs))
        if not (inspect.ismethod(value) and value.__self__ is model):
            return value
        computes = not name.startswith("_") and not hasattr(torch.nn.Module, name)

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = core.method(value, args, kwargs) if computes else value(*args, **kwargs)
            return self if result is model else result

        return method

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self._fitted_model).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fitted_model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._fitted_model, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._fitted_model), "plan"})

    def __repr__(self) -> str:
        return repr(self._fitted_model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _pickled(self._fitted_model, self._fitted_core.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return wrap(copy.deepcopy(self._fitted_model, memo), self._fitted_core.options)


def _pickled(model: Callable[..., Any], options: Options) -> Any:
    """A pickle is a call of the public `fit`, so it opens in every later version. Plans are made again."""
    from snugfit._fit.api import fit

    settings: dict[str, Any] = {"outputs": options.outputs, "fuse": options.fuse, "compile": options.compile}
    return functools.partial(fit, **settings), (model, options.budget.given)


@functools.cache
def _wrapper_class(base: type[FittedModule], methods: tuple[str, ...]) -> type[FittedModule]:
    """Python looks `len(x)` and `x[0]` up on the class, so a fitted `Sequential` needs one that has them."""

    def forwarding(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self._fitted_model, name)(*args)

    members = {name: forwarding(name) for name in methods}
    return type(base.__name__, (base,), {**members, "__slots__": ()}) if methods else base


def window_onto(model: torch.nn.Module, core: Core, base: Any = FittedModule) -> Any:
    methods = tuple(name for name in _CONTAINER_METHODS if hasattr(type(model), name))
    return _wrapper_class(base, methods)(model, core)


def unwrap(model: Any) -> tuple[Any, Options | None]:
    """What `fit` was given, if it made `model`."""
    if type(model) is FittedFunction:
        return model.__wrapped__, model._core.options
    if not issubclass(type(model), FittedModule):
        return model, None
    if type(model._fitted_core) is not Core:
        raise SnugfitError(
            "The model is sharded or offloaded already. Call snugfit.fit first, and snugfit.offload once."
        )
    return model._fitted_model, model._fitted_core.options


def wrap(model: Callable[..., Any], options: Options) -> Any:
    """Fitting a fitted model again replaces its options."""
    model = unwrap(model)[0]
    is_module = isinstance(model, torch.nn.Module)
    return window_onto(model, Core(options)) if is_module else FittedFunction(model, options)
