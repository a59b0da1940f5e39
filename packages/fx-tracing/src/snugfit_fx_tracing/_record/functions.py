"""The user's Python in a custom autograd `Function`: its call, and its backward with what that is left."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.internal.calls import Sealed, with_leaves
from snugfit.internal.operators import freeze, instances, substitute
from snugfit.internal.sizes import from_torch, resolved, to_torch
from snugfit.plugin import Call, TensorMetadata


class _Itself:
    """A weight that is more than its values, and so is no operand of a graph."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.tensor is self.tensor


def with_holes(value: Any, stays: Callable[[torch.Tensor], bool]) -> tuple[Any, list[torch.Tensor]]:
    """`value` with `...` in place of its tensors, and those."""
    taken = [each for each in instances(value, torch.Tensor) if not stays(each)]
    return from_torch(substitute(value, torch.Tensor, lambda x: _Itself(x) if stays(x) else ...)), taken


def filled(value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    supply = iter(tensors)
    return substitute(
        to_torch(resolved(value)), (type(...), _Itself), lambda x: next(supply) if x is ... else x.tensor
    )


class Boxed(Sealed):
    """Objects that hold tensors, as a dataclass does. It is a copy, with none of those in it."""

    def __init__(self, call: Call) -> None:
        self._empty, self.count = (
            with_leaves(call, lambda _: torch.empty(0, device="meta")),
            len(call.tensors),
        )

    def __hash__(self) -> int:
        return hash(self._empty.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Boxed) and other._empty.key == self._empty.key

    def holding(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        supply = iter(tensors)
        return with_leaves(self._empty, lambda _: next(supply)).kwargs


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
        with ExitStack() as modes:
            for device, dtype in self.autocast.items():
                modes.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return self.cls.apply(*filled(self.args, tensors), **to_torch(resolved(self.kwargs)))


@dataclass(frozen=True)
class BackwardCall:
    """A call of `cls.backward`, as autograd makes it. It takes the context's tensors, then cotangents."""

    cls: Any
    wanted: tuple[bool, ...]
    attributes: dict[str, Any]
    """Those of the context that hold tensors, with `...` for each."""
    boxed: Boxed
    """Those that hold tensors in other than plain containers."""
    others: dict[str, Any]
    """The rest are the very objects, so that a guard sees a change in them."""
    results: tuple[TensorMetadata | None, ...]
    """None for what is no tensor."""
    inputs: tuple[tuple[int | None, TensorMetadata], ...]
    """For each tensor that the forward was given: its place among the arguments, and its metadata."""
    wants_zeros: bool
    present: tuple[int, ...] = ()
    """The places of the results that have a cotangent."""

    @property
    def key(self) -> Hashable:
        return freeze(list(vars(self).values()))

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor | None]:
        context, count = Context(self.wanted), len(tensors) - len(self.present)
        vars(context).update(self.others, **filled(self.attributes, tensors))
        vars(context).update(self.boxed.holding(tensors[count - self.boxed.count : count]))
        given = dict(zip(self.present, tensors[count:], strict=True))
        for at, value in enumerate(to_torch(self.results)):
            if self.wants_zeros and value is not None and at not in given:
                given[at] = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
        found = self.cls.backward(context, *map(given.get, range(len(self.results))))
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self.wanted) or any(each is not None for each in found[len(self.wanted) :]):
            raise TypeError(f"{len(found)} gradients are returned for {len(self.wanted)} arguments")
        if any(found[at] is not None for at in set(range(len(found))).difference(dict(self.inputs))):
            raise TypeError("a gradient is returned for what is no tensor")
        return [
            None
            if at is None or not self.wanted[at] or found[at] is None
            else found[at].sum_to_size(value.shape).to(value.device, value.dtype)
            for at, value in to_torch(self.inputs)
        ]


class Context:
    """Stands in for the one that autograd makes."""

    def __init__(self, wanted: tuple[bool, ...]) -> None:
        self.needs_input_grad = wanted
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: torch.Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value

    def mark_dirty(self, *tensors: torch.Tensor) -> None:
        self.dirty_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass
