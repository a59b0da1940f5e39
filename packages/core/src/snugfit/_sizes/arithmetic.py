"""Questions about sizes that put no more conditions on symbols than their answers need."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

import torch

from snugfit._operators.values import TensorMetadata
from snugfit._sizes.symbols import followed, in_numbers


def divides(divisor: int, size: int) -> bool:
    """For a caller to whom False is always a safe answer: only True is noted as a condition."""
    return in_numbers(size) % in_numbers(divisor) == 0 and size % divisor == 0


def always_divides(divisor: int, size: int) -> bool:
    """Whatever values the symbols have, so that a coincidence becomes no condition."""
    if (symbols := followed()) is None:
        return size % divisor == 0
    (a, needed), (b, present) = map(symbols.factors_of, (divisor, size))
    return b % a == 0 and Counter(needed) <= Counter(present)


def are_equal(a: int, b: int) -> bool:
    """As with `divides`, only True is noted."""
    return in_numbers(a) == in_numbers(b) and a == b


def common_shape(*shapes: Sequence[int]) -> tuple[int, ...]:
    """As `torch.broadcast_shapes`, which would pin each size."""
    found = []
    for sizes in zip_longest(*(each[::-1] for each in shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in others):
            raise ValueError(f"{shapes} do not broadcast")
        found.append(first)
    return tuple(found[::-1])


def largest(a: int, b: int) -> int:
    """With no condition on which it is."""
    return symbols.apply(torch.sym_max, a, b) if (symbols := followed()) else max(a, b)


def factor_of(size: int, number: int) -> int:
    """The factor of `size` that `number` stands for, as a length does in batch x length."""
    symbols = followed()
    constant, factors = symbols.factors_of(size) if symbols else (size, [])
    found = 1
    for factor in factors:
        if constant % number and (value := in_numbers(factor)) > 1 and number % value == 0:
            found, number = found * factor, number // value
    return found * number


def gcd(a: int, b: int) -> int:
    """At other values of the symbols it still divides both, but may not be the greatest that does."""
    if not followed():
        return math.gcd(a, b)
    if divides(a, b) or divides(b, a):
        return a if in_numbers(a) <= in_numbers(b) else b
    number = math.gcd(*in_numbers((a, b)))
    common = factor_of(a, number)
    holds = divides(common, a) and divides(common, b)
    assert holds, "it has the value of their divisor"
    return common


def lcm(a: int, b: int) -> int:
    return a // gcd(a, b) * b if followed() else math.lcm(a, b)


def bounds(start: int | None, stop: int | None, step: int, size: int) -> tuple[int, int, int]:
    """`slice(start, stop, step).indices(size)` for a positive step, with no need of the plain numbers."""

    def clamped(end: int) -> int:
        if type(end) is int and end >= sys.maxsize:
            return size
        return max(end + size, 0) if end < 0 else min(end, size)

    return 0 if start is None else clamped(start), size if stop is None else clamped(stop), step


def strides_like(example: TensorMetadata, shape: Sequence[int]) -> tuple[int, ...] | None:
    """Those that lay out `shape` as `example` is, which has its present values. None if that has gaps."""
    known, step = {0: 0, 1: 1}, 1
    for dim in sorted(range(example.ndim), key=example.stride.__getitem__):
        if example.stride[dim] and example.shape[dim] > 1:
            if example.stride[dim] != in_numbers(step):
                return None
            step *= shape[dim]
            known[in_numbers(step)] = step
    return tuple(known.get(each, each) for each in example.stride)
