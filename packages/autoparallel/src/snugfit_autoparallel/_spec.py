"""How one tensor lies on a mesh."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement as DTensorPlacement


class Whole(enum.Enum):
    """Every rank of the axis holds the full shape: equal values, or terms of a sum."""

    REPLICATED = "R"
    PARTIAL = "P"

    __hash__ = object.__hash__  # An Enum's own is written in Python.

    def __str__(self) -> str:
        return self.value

    def __repr__(self) -> str:
        return self.name


REPLICATED: Final = Whole.REPLICATED
PARTIAL: Final = Whole.PARTIAL


@dataclass(frozen=True)
class Split:
    """The ranks of the axis share out dimension `dim`, which is cut only at multiples of `unit` elements."""

    dim: int
    unit: int = 1

    def __post_init__(self) -> None:
        if type(self.dim) is not int or type(self.unit) is not int or self.dim < 0 or self.unit < 1:
            raise ValueError(f"A split needs integers, dim from 0 and unit from 1, but got {self!r}.")

    def __str__(self) -> str:
        return f"S{self.dim}" if self.unit == 1 else f"S{self.dim}x{self.unit}"

    def piece_length(self, length: int, pieces: int) -> int:
        """The length of the first and longest piece."""
        block = self.unit * pieces
        return min((length + block - 1) // block * self.unit, length)


class Interval(NamedTuple):
    """As a `range`, whose ends cannot be symbols."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


Placement: TypeAlias = Whole | Split


@dataclass(frozen=True)
class ShardingSpec:
    """How a tensor lies on a mesh: for each mesh axis, replicated, a partial sum, or split.

    Splits follow DTensor and `torch.chunk`. The axes cut in order, each cutting the piece that the earlier
    ones left, so trailing pieces may be short or empty. In text, "R" is replicated, "P" partial, "S1" a
    split of dimension 1, and "S1x64" one that keeps blocks of 64 elements together.

    >>> spec = ShardingSpec.parse("S0,S1x4")
    >>> spec.ranges((5, 12), (2, 2), (1, 1))
    (range(3, 5), range(8, 12))
    >>> spec.local_shape((5, 12), (2, 2))
    (3, 8)
    """

    placements: tuple[Placement, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "placements", tuple(self.placements))
        units: dict[int, int] = {}
        for each in self.placements:
            if isinstance(each, Split):
                if units.setdefault(each.dim, each.unit) != each.unit:
                    raise ValueError(f"The splits of dimension {each.dim} in {self} must have one unit.")
            elif not isinstance(each, Whole):
                raise TypeError(
                    f"A placement is REPLICATED, PARTIAL or a Split, but got {each!r}. "
                    "ShardingSpec.parse reads text, and ShardingSpec.from_dtensor DTensor's placements."
                )
        # Planning looks specs up millions of times. Integers hash alike in every process.
        key = [(p.dim, p.unit) if isinstance(p, Split) else p is PARTIAL for p in self.placements]
        object.__setattr__(self, "_hash", hash(tuple(key)))

    def __hash__(self) -> int:
        return self._hash  # type: ignore[attr-defined, no-any-return]

    def __str__(self) -> str:
        return ",".join(map(str, self.placements))

    @classmethod
    def replicated(cls, ndim_of_mesh: int) -> ShardingSpec:
        """Every rank holds the whole tensor."""
        return cls((REPLICATED,) * ndim_of_mesh)

    @classmethod
    def parse(cls, text: str) -> ShardingSpec:
        """The inverse of `str`."""
        placements: list[Placement] = []
        for word in map(str.strip, text.split(",")):
            if word in ("R", "P"):
                placements.append(Whole(word))
            elif match := re.fullmatch(r"S([0-9]+)(?:x([0-9]+))?", word):
                placements.append(Split(int(match[1]), int(match[2] or 1)))
            else:
                raise ValueError(
                    f"Cannot read {word!r} in the sharding {text!r}. Write R, P, S<dim> or S<dim>x<unit> "
                    "for each mesh axis, with commas between, as in 'S0,R'."
                )
        return cls(tuple(placements))

    @classmethod
    def from_dtensor(cls, placements: Sequence[DTensorPlacement]) -> ShardingSpec:
        """The spec for a DTensor's placements: `Replicate`, `Shard`, and `Partial` sums."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        converted: list[Placement] = []
        for each in placements:
            # Subclasses, such as a strided shard, lay their values out differently.
            if type(each) is Replicate:
                converted.append(REPLICATED)
            elif type(each) is Shard:
                converted.append(Split(each.dim))
            elif type(each) is Partial and each.reduce_op == "sum":
                converted.append(PARTIAL)
            else:
                raise ValueError(f"{each!r} has no equivalent. Use Replicate(), Shard(dim) or Partial().")
        return cls(tuple(converted))

    def to_dtensor(self) -> tuple[DTensorPlacement, ...]:
        """DTensor's placements for this spec, whose units must all be 1."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        if any(isinstance(each, Split) and each.unit != 1 for each in self.placements):
            raise ValueError(f"DTensor cannot express {self}: it only splits in units of 1 element.")
        whole = {REPLICATED: Replicate(), PARTIAL: Partial()}
        return tuple(Shard(each.dim) if isinstance(each, Split) else whole[each] for each in self.placements)

    def summed(self) -> ShardingSpec:
        """This spec once its partial sums are added up."""
        if PARTIAL not in self.placements:
            return self
        return ShardingSpec(tuple(REPLICATED if each is PARTIAL else each for each in self.placements))

    def ranges(
        self, shape: Sequence[int], mesh_shape: Sequence[int], coordinate: Sequence[int]
    ) -> tuple[range, ...]:
        """For each dimension of a tensor, the indices that the rank at `coordinate` holds."""
        return tuple(range(*each) for each in self._spans(shape, mesh_shape, coordinate))

    def _spans(
        self, shape: Sequence[int], mesh_shape: Sequence[int], coordinate: Sequence[int]
    ) -> list[Interval]:
        if len(mesh_shape) != len(self.placements):
            raise ValueError(f"The sharding {self} needs one placement for each axis of {tuple(mesh_shape)}.")
        if len(coordinate) != len(mesh_shape):
            raise ValueError(f"{tuple(coordinate)} is not a coordinate in the mesh {tuple(mesh_shape)}.")
        held = [Interval(0, length) for length in shape]
        for each, pieces, index in zip(self.placements, mesh_shape, coordinate, strict=True):
            if not 0 <= index < pieces:
                raise ValueError(f"{tuple(coordinate)} is not a coordinate in the mesh {tuple(mesh_shape)}.")
            if isinstance(each, Split):
                if each.dim >= len(held):
                    raise ValueError(f"The sharding {self} splits a dimension that {tuple(shape)} lacks.")
                start, stop = held[each.dim]
                first = start + index * (length := each.piece_length(stop - start, pieces))
                held[each.dim] = Interval(min(stop, first), min(stop, first + length))
        return held

    def local_shape(
        self, shape: Sequence[int], mesh_shape: Sequence[int], coordinate: Sequence[int] | None = None
    ) -> tuple[int, ...]:
        """The shape that the rank at `coordinate` holds. The default is rank 0, whose piece is largest."""
        if coordinate is None:
            coordinate = (0,) * len(mesh_shape)
        return tuple([stop - start for start, stop in self._spans(shape, mesh_shape, coordinate)])


def result_spec(made: ShardingSpec, gathers: bool) -> ShardingSpec:
    """How a result is handed over: whole, or else in the nearest way that a DTensor can hold."""
    kept = (
        each if not gathers and isinstance(each, Split) and each.unit == 1 else REPLICATED
        for each in made.placements
    )
    return ShardingSpec(tuple(kept))
