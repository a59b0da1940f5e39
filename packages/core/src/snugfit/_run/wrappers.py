"""The objects that `fit`, `offload` and `shard` return. A module's is a window onto it, not a copy."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Protocol

import torch

from snugfit._plan.report import Plan


class Runtime(Protocol):
    """What a wrapper hands its calls to."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        """A call of one of the model's own methods, such as `generate`."""

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Plan: ...

    def attribute(self, wrapper: Any, name: str) -> Any:
        """One that replaces the model's, or else None."""

    def remake(self) -> tuple[Callable[..., Any], object]:
        """For a pickle or a copy: `make` and `budget`, where `make(model, budget)` is a like wrapper."""


class FittedFunction:
    def __init__(self, function: Callable[..., Any], runtime: Runtime) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self._runtime = function, runtime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runtime.call(self.__wrapped__, args, kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do. It allocates no activations and changes nothing."""
        return self._runtime.plan(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        make, budget = self._runtime.remake()
        return make, (self.__wrapped__, budget)

    def __repr__(self) -> str:
        return f"snugfit.fit({self.__wrapped__!r}, budget={self._runtime.remake()[1]!r})"


_OWN = frozenset(
    {"plan", "__call__", "__reduce__", "__reduce_ex__", "__deepcopy__", "_fitted_runtime", "_fitted_model"}
)
_CONTAINER_METHODS = ("__len__", "__iter__", "__getitem__", "__setitem__", "__delitem__", "__contains__")


def _call(runtime: Runtime, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return runtime.call(function, args, kwargs)


class _Forward(functools.partial[Any]):
    """Equal at each look-up, as a bound method is. That is how accelerate finds it under its own wrappers."""

    def __eq__(self, other: object) -> bool:
        return type(other) is _Forward and self.args == other.args

    def __hash__(self) -> int:
        return id(self.args[0])


class FittedModule(torch.nn.Module):
    """Every attribute is the model's, `__class__` included, so `isinstance` holds as it did."""

    __slots__ = ("_fitted_model", "_fitted_runtime")
    _fitted_runtime: Runtime
    _fitted_model: torch.nn.Module

    def __init__(self, model: torch.nn.Module, runtime: Runtime) -> None:
        object.__setattr__(self, "__dict__", model.__dict__)
        object.__setattr__(self, "_fitted_model", model)
        object.__setattr__(self, "_fitted_runtime", runtime)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fitted_runtime.call(self._fitted_model, args, kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call with these arguments would do. It allocates no activations and changes nothing."""
        return self._fitted_runtime.plan(self._fitted_model, args, kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        model, runtime = self._fitted_model, self._fitted_runtime
        if (own := runtime.attribute(self, name)) is not None:
            return own
        value = getattr(model, name)
        if name == "forward":
            return functools.update_wrapper(_Forward(_call, runtime, value), value)
        if not (inspect.ismethod(value) and value.__self__ is model):
            return value
        computes = not name.startswith("_") and not hasattr(torch.nn.Module, name)

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = runtime.method(value, args, kwargs) if computes else value(*args, **kwargs)
            return self if result is model else result

        return method

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self._fitted_model).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" and type(value) is _Forward and value.args[0] is self._fitted_runtime:
            value = value.args[1]  # It is put back, and the model itself must not keep a budget.
        setattr(self._fitted_model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._fitted_model, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(self._fitted_model), "plan"})

    def __repr__(self) -> str:
        return repr(self._fitted_model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        make, budget = self._fitted_runtime.remake()
        return make, (self._fitted_model, budget)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        make, budget = self._fitted_runtime.remake()
        return make(copy.deepcopy(self._fitted_model, memo), budget)


@functools.cache
def _wrapper_class(methods: tuple[str, ...]) -> type[FittedModule]:
    """Python looks `len(x)` and `x[0]` up on the class, so a fitted `Sequential` needs one that has them."""

    def forwarding(name: str) -> Callable[..., Any]:
        return lambda self, *args: getattr(self._fitted_model, name)(*args)

    members = {name: forwarding(name) for name in methods}
    return (
        type(FittedModule.__name__, (FittedModule,), {**members, "__slots__": ()})
        if methods
        else FittedModule
    )


def window_onto(model: torch.nn.Module, runtime: Runtime) -> Any:
    methods = tuple(name for name in _CONTAINER_METHODS if hasattr(type(model), name))
    return _wrapper_class(methods)(model, runtime)


def unwrapped(model: Any) -> tuple[Any, Runtime | None]:
    """What a wrapper holds. Any other model has no runtime."""
    if type(model) is FittedFunction:
        return model.__wrapped__, model._runtime
    return (
        (model._fitted_model, model._fitted_runtime)
        if issubclass(type(model), FittedModule)
        else (model, None)
    )
