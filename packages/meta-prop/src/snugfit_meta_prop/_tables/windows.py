"""What the entries of windowed operators share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from snugfit.internal.graphs import Emitter

aten = torch.ops.aten


def with_argument(values: list[Any], at: int, value: Any) -> list[Any]:
    return [*values[:at], value, *values[at + 1 :]]


def steps(elements: int, stride: int) -> int:
    return max(-(-elements // stride), 0)


def for_dim(values: int | Sequence[int], at: int) -> int:
    return values if isinstance(values, int) else values[at if len(values) > 1 else 0]


def for_each_dim(values: int | Sequence[int], rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def with_batch(emit: Emitter, image: fx.Node | None, rank: int) -> fx.Node:
    assert image is not None
    shape = emit.value(image).shape
    return emit.reshape(image, [*[1] * (rank + 2 - len(shape)), *shape])


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    """What lies before the image. "same" may put one more after it."""
    dilation: list[int]
    groups: int

    def convolve(self, emit: Emitter, image: fx.Node, weight: fx.Node, extra: list[int] | None = None) -> Any:
        """Transposed, if `extra` gives the output's padding."""
        transposed = extra is not None, extra or [0] * len(self.stride)
        return emit(aten.convolution.default, image, weight, None, *self[:3], *transposed, self.groups)
