"""Tensors without their data, and operator calls made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from snugfit._python import objects

_CONTAINERS, _SEQUENCES = (list, tuple, dict), (list, tuple)


def operators(names: str) -> list[Any]:
    """ATen overloads by name: "add.Tensor" is one, and "add" is all that neither write nor take `out=`."""
    found = []
    for name in names.split():
        packet_name, _, overload = name.partition(".")
        packet = getattr(torch.ops.aten, packet_name)
        overloads = [getattr(packet, each) for each in ([overload] if overload else packet.overloads())]
        found += [op for op in overloads if overload or not op._schema.is_mutable]
    return found


class TensorMetadata(NamedTuple):
    """All that decides how an operator treats a tensor, but for its values."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorMetadata:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense copy."""
        return math.prod(self.shape) * self.dtype.itemsize


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps; `order` lists the dimensions from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def memory_order(tensor: TensorMetadata) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: (-tensor.stride[dim], dim))


def has_strides(tensor: TensorMetadata, strides: Sequence[int]) -> bool:
    """Compares strides where they matter: that of a dimension of length 1 is never used."""
    return all(size < 2 or a == b for size, a, b in zip(tensor.shape, tensor.stride, strides, strict=True))


def is_contiguous(tensor: TensorMetadata) -> bool:
    return has_strides(tensor, dense_strides(tensor.shape)) or 0 in tensor.shape


def is_dense(tensor: TensorMetadata) -> bool:
    return has_strides(tensor, dense_strides(tensor.shape, memory_order(tensor)))


def dense_like(tensor: TensorMetadata) -> TensorMetadata:
    """As a copy of it would be: with no gaps or repeats, and its dimensions in the same order."""
    order = None if 0 in tensor.stride else memory_order(tensor)
    return tensor if is_dense(tensor) else tensor._replace(stride=dense_strides(tensor.shape, order))


def same_layout(a: TensorMetadata, b: TensorMetadata) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device and has_strides(a, b.stride)


def span_bytes(tensor: TensorMetadata) -> int:
    """The size of the smallest storage that holds the tensor."""
    if 0 in tensor.shape:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride, strict=True))
    return (last + 1) * tensor.dtype.itemsize


def substitute(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """Operator arguments with each instance of `kind` replaced, in order."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) not in _CONTAINERS:
        if not isinstance(value, _CONTAINERS) or type(value) is TensorMetadata:
            return value
        if not type(value).__module__.startswith("torch"):
            return _substitute_in_subclass(value, kind, replace)
    if isinstance(value, dict):
        return {key: substitute(item, kind, replace) for key, item in value.items()} if value else {}
    items = list(value)
    for at, item in enumerate(value):  # Planning spends much of its time here, so a leaf takes no call.
        if isinstance(item, kind):
            items[at] = replace(item)
        elif isinstance(item, _CONTAINERS):
            items[at] = substitute(item, kind, replace)
    return items if isinstance(value, list) else tuple(items)


def _substitute_in_subclass(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """A container of the model's own, such as a named tuple, keeps its class and runs none of its code."""
    if next(instances(value, kind), value) is value:
        return value
    contents = objects.read(value)
    count = len(contents.values) - len(contents.attributes)
    items = substitute(contents.values[:count], kind, replace)
    made = objects.create(type(value), items)
    objects.write(made, contents._replace(values=[*items, *contents.values[count:]]))
    return made


def instances(value: Any, kind: type | tuple[type, ...]) -> Iterator[Any]:
    """Each instance of `kind` in operator arguments, in the order that `substitute` visits them."""
    found: list[Any] = []
    _collect((value,), kind, found)
    return iter(found)


def _collect(items: Iterable[Any], kind: type | tuple[type, ...], found: list[Any]) -> None:
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif isinstance(item, _CONTAINERS) and type(item) is not TensorMetadata:
            _collect(item if type(item) in _SEQUENCES else objects.items_in(item), kind, found)


def freeze(value: Any) -> Hashable:
    """Arguments as a key. 1, 1.0 and True promote differently, and 0.0 and -0.0 divide differently."""
    kind = type(value)
    if kind is int or kind is TensorMetadata or value is None:
        return value  # type: ignore[no-any-return]
    if isinstance(value, (list, tuple)):
        items = value if kind in _SEQUENCES else objects.items_in(value)
        return tuple([item if type(item) is int else freeze(item) for item in items])
    if isinstance(value, dict):
        return tuple([(key, freeze(item)) for key, item in value.items()])
    if issubclass(kind, (float, complex, bool, slice)):
        return repr(value)
    return value if isinstance(value, Hashable) else id(value)


class OpCall:
    """One call of an operator, with `TensorMetadata` where the tensors go.

    `inputs` lists those tensors in order. `call["dim"]` reads an argument by its name in the schema.
    """

    __slots__ = ("_hash", "_key", "args", "inputs", "kwargs", "op")

    def __init__(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> None:
        self.op = op
        self.args = tuple(args)
        self.kwargs = dict(kwargs or {})
        self.inputs: tuple[TensorMetadata, ...] = tuple(instances((self.args, self.kwargs), TensorMetadata))
        self._key = (op, freeze(self.args), freeze(self.kwargs))
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpCall) and self._key == other._key

    def __getitem__(self, name: str) -> Any:
        return self.named()[name]

    def __repr__(self) -> str:
        return f"OpCall({self.op}, {self.args}, {self.kwargs})"

    def named(self) -> dict[str, Any]:
        """Every argument by name, defaults included."""
        return named_arguments(self.op, self.args, self.kwargs)


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[at] if at < len(args) else kwargs.get(argument.name, argument.default_value)
        for at, argument in enumerate(op._schema.arguments)
    }


def positional(op: Any, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `named_arguments`, with defaults left out where they can be."""

    def is_default(argument: Any) -> bool:
        value, default = named[argument.name], argument.default_value
        return argument.has_default_value() and type(value) is type(default) and value == default

    leading = [argument for argument in op._schema.arguments if not argument.kwarg_only]
    while leading and is_default(leading[-1]):
        leading.pop()
    options = [
        argument for argument in op._schema.arguments if argument.kwarg_only and not is_default(argument)
    ]
    return [named[each.name] for each in leading], {each.name: named[each.name] for each in options}
