"""A result or side effect with holes where the tensors go, to be filled in on every call."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from snugfit.internal.calls import is_traceable, objects, tensor_without_memory
from snugfit.internal.sizes import TORCH_NUMBERS, from_torch, in_numbers
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._references import hides_a_symbol, numbers_in
from snugfit_fx_tracing._traced import traced_of


@dataclass(eq=False)
class _Output:
    index: int
    attributes: dict[str, Any]
    """What the model set on the tensor."""
    cls: type | None = None
    """None for a tensor from before the call."""


@dataclass(eq=False)
class _Wrapper:
    """A subclass that is nothing but its attributes."""

    cls: type
    value: TensorMetadata
    attributes: Any = None


@dataclass(frozen=True)
class _Given:
    """One of the call's tensors that is such a wrapper."""

    index: int


@dataclass(frozen=True)
class _Argument:
    """One of the containers that the caller passed."""

    index: int


@dataclass(frozen=True)
class _Sized:
    """A number, a shape or a slice that has symbols."""

    make: Callable[[Sequence[Any]], Any]
    numbers: Sequence[Any]


_MAKERS: dict[type, Callable[[Sequence[Any]], Any]] = {torch.Size: torch.Size, slice: lambda x: slice(*x)}


@dataclass(eq=False)
class _New:
    cls: type
    contents: objects.Contents = field(init=False)


class TemplateWriter:
    def __init__(
        self,
        output_index: Callable[[torch.Tensor], int],
        arguments: Sequence[Any],
        existing: Container[int],
        wrappers: Mapping[int, int],
    ) -> None:
        """`wrappers` has, by id, the places of those among the call's tensors."""
        self._output_index, self._existing = output_index, existing
        self._done: dict[int, Any] = {id(value): _Argument(at) for at, value in enumerate(arguments)}
        self._done.update((key, _Given(at)) for key, at in wrappers.items())
        self.kept: set[int] = set()
        """The ids of the objects from before the call that the templates refer to."""
        self.shares_new_objects = False
        """The call made a mutable object that cannot be made again, so two calls must not both get it."""

    def describe(self, value: Any) -> Any:
        if id(value) in self._done:
            return self._done[id(value)]
        if isinstance(value, torch.Tensor) and id(value) not in self._existing and _is_new_wrapper(value):
            wrapper = self._done[id(value)] = _Wrapper(type(value), from_torch(TensorMetadata.of(value)))
            wrapper.attributes = self.describe(vars(value))
            return wrapper
        if isinstance(value, torch.Tensor):
            traced = traced_of(value)
            output = self._done[id(value)] = _Output(
                self._output_index(value), {}, traced.cls if traced else None
            )
            attributes = vars(value) if traced else {}
            output.attributes.update((name, self.describe(each)) for name, each in attributes.items())
            return output
        if any(isinstance(each, TORCH_NUMBERS) for each in numbers_in(value) or [value]):
            return _Sized(
                _MAKERS.get(type(value), itemgetter(0)), from_torch([*numbers_in(value)] or [value])
            )
        if id(value) in self._existing or objects.base_of(type(value)) is None:
            if id(value) not in self._existing:
                self.shares_new_objects |= isinstance(value, np.ndarray | bytearray | Iterator)
                self.shares_new_objects |= hides_a_symbol(value, lambda x: id(x) in self._existing or None)
            self.kept.add(id(value))
            return value
        new = self._done[id(value)] = _New(type(value))
        new.contents = self.describe_contents(objects.read(value))
        return new

    def describe_contents(self, contents: objects.Contents) -> objects.Contents:
        return contents._replace(values=[self.describe(item) for item in contents.values])


def _is_new_wrapper(tensor: torch.Tensor) -> bool:
    is_real = traced_of(tensor) is None and private.is_wrapper(tensor)
    return is_real and is_traceable(type(tensor)) and not tensor.requires_grad


def outputs_in(template: Any) -> set[int]:
    """The places of the graph's outputs that fill its holes."""

    def parts(each: Any) -> Sequence[Any]:
        return (
            [each.contents] if type(each) is _New else each.values if type(each) is objects.Contents else ()
        )

    return {each.index for each in objects.reachable(template, parts) if type(each) is _Output}


class TemplateReader:
    def __init__(
        self, outputs: Sequence[torch.Tensor], arguments: Sequence[Any], tensors: Sequence[torch.Tensor]
    ) -> None:
        self._outputs, self._arguments, self._tensors = outputs, arguments, tensors
        self._made: dict[_New | _Output | _Wrapper, Any] = {}

    def fill(self, template: Any) -> Any:
        kind = type(template)
        if kind is _Output:
            return self._made[template] if template in self._made else self._tensor(template)
        if kind is _Given:
            return self._tensors[template.index]
        if kind is _Wrapper:
            if template not in self._made:
                self._made[template] = tensor_without_memory(template.cls, in_numbers(template.value), False)
                vars(self._made[template]).update(self.fill(template.attributes))
            return self._made[template]
        if kind is _Argument:
            return self._arguments[template.index]
        if kind is _Sized:
            return template.make(in_numbers(template.numbers))
        if kind is not _New:
            return template
        if template not in self._made:
            immutable = objects.is_immutable(template.cls)
            if not immutable:
                self._made[template] = objects.create(template.cls)
            contents = self.fill_contents(template.contents)
            if immutable:
                items = contents.values[: len(contents.values) - len(contents.attributes)]
                self._made[template] = objects.create(template.cls, items)
            objects.write(self._made[template], contents)
        return self._made[template]

    def _tensor(self, template: _Output) -> torch.Tensor:
        tensor = self._outputs[template.index]
        if template.cls not in (None, torch.Tensor) and type(tensor) is not template.cls:
            with private.without_torch_function(), torch.enable_grad():
                tensor = tensor.as_subclass(template.cls)
        self._made[template] = tensor
        vars(tensor).update({name: self.fill(each) for name, each in template.attributes.items()})
        return tensor

    def fill_contents(self, contents: objects.Contents) -> objects.Contents:
        return contents._replace(values=[self.fill(item) for item in contents.values])
