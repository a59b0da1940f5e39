"""Which of a call's sizes vary between calls, and the symbols that stand for them."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch

from snugfit._call.call import Call
from snugfit._operators.values import TensorMetadata, is_dense, memory_order
from snugfit._sizes.arithmetic import strides_like
from snugfit._sizes.conditions import Values
from snugfit._sizes.symbols import Symbols
from snugfit._torch_private import has_storage, is_traceable


class CallSizes(NamedTuple):
    family: Hashable
    """Equal for calls that differ in nothing but their `numbers`."""
    numbers: tuple[int, ...]
    """Its tensors' lengths and its large integers; then the pitches of those tensors that have gaps."""

    @classmethod
    def of(cls, call: Call) -> "CallSizes":
        layouts, numbers = [], list(call._sizes)
        for tensor in filter(_is_strided, call.tensors):
            if not tensor.is_contiguous():
                order, pitches = _pitches(value := TensorMetadata.of(tensor))
                layouts.append((order, value.stride if pitches is None else len(pitches)))
                numbers += pitches or ()
        return cls((call._family, *layouts), tuple(numbers))


def can_vary(call: Call, takes_meta: bool = False) -> bool:
    """Whether a tensor with symbols can stand in for each of its own."""
    ordinary = (
        _has_stand_in(each) and not each.is_nested and (takes_meta or not each.is_meta)
        for each in call.tensors
    )
    return all(ordinary) and not any(type(each) is torch.Tensor and vars(each) for each in call.tensors)


def _has_stand_in(tensor: torch.Tensor) -> bool:
    is_subclass = not isinstance(tensor, torch.nn.Parameter) and type(tensor) is not torch.Tensor
    return _is_strided(tensor) and is_traceable(type(tensor)) if is_subclass else has_storage(tensor)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _pitches(value: TensorMetadata) -> tuple[tuple[int, ...], list[int] | None]:
    """Its dimensions from the innermost, and each one's stride in steps of the one before.

    A dense tensor needs none. None says that they are not whole numbers.
    """
    order = tuple(dim for dim in reversed(memory_order(value)) if value.shape[dim] > 1 and value.stride[dim])
    steps = [divmod(outer, inner) for inner, outer in pairwise([1, *(value.stride[dim] for dim in order)])]
    if is_dense(value):
        return order, []
    return order, None if any(rest for _, rest in steps) else [pitch for pitch, _ in steps]


@dataclass(frozen=True)
class Varying:
    """Numbers that have always changed by the same amount share a symbol, as a cache and its mask do."""

    terms: Sequence[tuple[str | None, int]]
    """For each of a call's numbers: its symbol, if it has one, and what is added to that."""

    @classmethod
    def between(cls, call: Call, numbers: Sequence[int], earlier: Sequence[Sequence[int]]) -> "Varying":
        names = _names(call, len(numbers))
        changes = [tuple(each[at] - now for each in earlier) for at, now in enumerate(numbers)]
        owners = [path for path, _ in call._size_paths] + [None] * (len(numbers) - len(call._sizes))
        places: list[int | None] = [None] * len(numbers)
        for at in sorted(range(len(numbers)), key=numbers.__getitem__):
            if any(changes[at]) and numbers[at] > 1:
                alike = [
                    each
                    for each, place in enumerate(places)
                    if each == place and changes[each] == changes[at]
                ]
                equal = (each for each in alike if numbers[each] == numbers[at])
                # An image's height and width do so only by chance.
                apart = (each for each in alike if owners[each] != owners[at])
                places[at] = next(chain(equal, apart), at)
        pairs = zip(places, numbers, strict=True)
        return cls([(None, now) if at is None else (names[at], now - numbers[at]) for at, now in pairs])

    def values_of(self, numbers: Sequence[int]) -> dict[str, int] | None:
        """None if the numbers do not vary so."""
        values: dict[Any, int] = {None: 0}
        for (name, offset), number in zip(self.terms, numbers, strict=True):
            if values.setdefault(name, number - offset) != number - offset:
                return None
        del values[None]
        return values

    def sizes(self, symbols: Symbols, values: Values) -> list[int]:
        """The call's numbers, as expressions of new symbols."""
        made: dict[str | None, Any] = {name: symbols.new(name, value) for name, value in values.items()}
        return [made.get(name, 0) + offset for name, offset in self.terms]


def _names(call: Call, count: int) -> list[str]:
    """As in `input_ids_dim1`. They become variables of the generated code."""
    names = [re.sub(r"\W|^(?=\d)", "_", each) for each in call._size_names()]
    names += ["pitch"] * (count - len(names))
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def with_sizes(call: Call, sizes: Sequence[int]) -> tuple[list[TensorMetadata], Iterator[int]]:
    """The call's tensors and its large integers, given an expression for each of its numbers."""
    pitches, tensors, rest = iter(sizes[len(call._sizes) :]), [], list(sizes[: len(call._sizes)])
    for tensor, at in reversed(list(zip(call.tensors, call._first_sizes, strict=True))):
        tensors.append(TensorMetadata.of(tensor)._replace(shape=tuple(rest[at : at + tensor.ndim])))
        del rest[at : at + tensor.ndim]
    made = []
    for tensor, value in zip(call.tensors, reversed(tensors), strict=True):
        order, own = _pitches(example := TensorMetadata.of(tensor))
        strides, step = list(example.stride), 1
        if tensor.is_contiguous() or own == []:
            strides = list(strides_like(example, value.shape) or strides)
        elif own is not None:
            for dim in order:
                strides[dim] = step = step * next(pitches)
        made.append(value._replace(stride=tuple(strides)))
    return made, iter(rest)
