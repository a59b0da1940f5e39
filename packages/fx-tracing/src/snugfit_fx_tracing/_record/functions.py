"""The user's Python that a graph runs: a call of a custom autograd `Function`."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.internal.operators import instances, substitute
from snugfit.internal.sizes import resolved, to_torch


@dataclass(frozen=True)
class Application:
    """A call of `cls.apply`, with `...` where its tensors go."""

    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wanted: tuple[bool, ...]
    """For each argument: whether it needs a gradient."""
    autocast: dict[str, torch.dtype]

    @property
    def slots(self) -> list[int | None]:
        """For each tensor: its place among the arguments; None inside a list, where it gets no gradient."""
        return [
            at if arg is ... else None for at, arg in enumerate(self.args) for _ in instances(arg, type(...))
        ]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self._forward(self.cls.apply, tensors)

    def _forward(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        supply = iter(tensors)
        with ExitStack() as modes:
            for device, dtype in self.autocast.items():
                modes.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            args, kwargs = to_torch(resolved((self.args, self.kwargs)))
            return function(*substitute(args, type(...), lambda _: next(supply)), **kwargs)

    def both_passes(self, *tensors: torch.Tensor) -> Any:
        context = _Context(self.wanted)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.cls.setup_context is torch.autograd.Function.setup_context:
                return self.cls.forward(context, *args, **kwargs)
            result = self.cls.forward(*args, **kwargs)
            self.cls.setup_context(context, args, result)
            return result

        with torch.no_grad():
            result = self._forward(forward, tensors)
            items = result if isinstance(result, tuple) else (result,)
            cotangents = [
                torch.empty_like(each) if isinstance(each, torch.Tensor) else None for each in items
            ]
            return result, cotangents, self.cls.backward(context, *cotangents)


class _Context:
    """Stands in for the one that autograd makes."""

    def __init__(self, wanted: tuple[bool, ...]) -> None:
        self.needs_input_grad = wanted
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def _ignore(self, *values: Any) -> None:
        pass

    save_for_forward = mark_dirty = mark_non_differentiable = set_materialize_grads = _ignore
