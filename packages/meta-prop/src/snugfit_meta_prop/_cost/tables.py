"""The tables, keyed by operator, that the other modules here file their entries in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from snugfit.plugin import OpCall, TensorMetadata

if TYPE_CHECKING:
    from snugfit_meta_prop._cost.seconds import Rates

Outputs = Sequence[TensorMetadata]


class Perhaps(int):
    """The size of a temporary that is an upper bound: it depends on values, or on a library's choice."""


class Guess(Perhaps):
    """A size that measurements do not bear out, or that none was made of. It leaves a plan unverified."""


TEMPORARIES: dict[Any, Callable[[OpCall, Outputs], list[int] | None]] = {}
"""The sizes of the allocations, besides its outputs, that are alive at a kernel's peak."""
FLOPS: dict[Any, Callable[[OpCall, TensorMetadata], int]] = {}
WORK: dict[Any, Callable[[OpCall, TensorMetadata, Rates, int, float], float]] = {}
"""A kernel's seconds, from its first output, the device's rates, its FLOPs and the time to move its bytes."""
