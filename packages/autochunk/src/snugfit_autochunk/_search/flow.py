"""Follows a loop's axis backwards through an operator and its operands' views.

A loop counts units. In a tensor it lies `Along(dim, outer, inner)`: each unit is `inner` elements of `dim`,
in each of `outer` blocks. A halo counts units too.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.internal.sizes import divides, followed
from snugfit.plugin import Along, Axis
from snugfit_autochunk._search.program import Operand, Operation, Program, Transfer

Halo = tuple[int, int]
Refinement = tuple[int, int]
"""Factors for `outer` and `inner`: a coarser loop that could pass where this one could not."""


class AxisUse(NamedTuple):
    """A loop over an operator's axis, which it sees as `(outer, units, inner)`."""

    axis: int
    outer: int = 1
    inner: int = 1


@dataclass(frozen=True, slots=True)
class Passage:
    """How the axis passes through one operator or view."""

    axis: Axis
    use: AxisUse
    output: Along | None
    inputs: tuple[Along | None, ...]
    halo: Halo


@dataclass(frozen=True, slots=True)
class Trail:
    """The axis in one operand: where it lies at each level, as far down as it can be followed."""

    places: tuple[Along, ...]
    views: tuple[Passage, ...]
    reaches_storage: bool
    halo: Halo
    """What the views add."""


@dataclass(frozen=True, slots=True, eq=False)
class Flow:
    passage: Passage
    trails: tuple[Trail | None, ...]
    refinements: tuple[Refinement, ...]


def widest(a: Halo, b: Halo) -> Halo:
    return max(a[0], b[0]), max(a[1], b[1])


def added(a: Halo, b: Halo) -> Halo:
    return a[0] + b[0], a[1] + b[1]


def allows(axis: Axis, use: AxisUse) -> bool:
    return use.outer == 1 or (divides(use.outer, axis.size) and axis.halo is None and not axis.positional)


def _passage(axis: Axis, use: AxisUse) -> Passage:
    def scaled(place: Along | None) -> Along | None:
        return place and Along(place.dim, place.outer * use.outer, place.inner * use.inner)

    before, after = (-(-steps // use.inner) for steps in axis.halo or (0, 0))
    return Passage(axis, use, scaled(axis.output), tuple(map(scaled, axis.inputs)), (before, after))


def _use_for(axes: Sequence[Axis], place: Along) -> AxisUse | None:
    for at, axis in enumerate(axes):
        output = axis.output
        if output and output.dim == place.dim and all(map(divides, output[1:], place[1:])):
            use = AxisUse(at, place.outer // output.outer, place.inner // output.inner)
            if allows(axis, use):
                return use
    return None


def _refinements(axes: Sequence[Axis], place: Along) -> Iterator[Refinement]:
    for axis in () if followed() else axes:  # They serve only the search.
        if axis.output and axis.output.dim == place.dim:
            outer, inner = math.lcm(place.outer, axis.output.outer), math.lcm(place.inner, axis.output.inner)
            if (outer, inner) != place[1:]:
                yield outer // place.outer, inner // place.inner


class Flows:
    """Answers are kept by the kind of operation, so each is worked out once for all layers."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._by_use: dict[tuple[int, AxisUse], Flow] = {}
        self._by_place: dict[tuple[int, Along], Flow | tuple[Refinement, ...]] = {}

    def producing(self, step: Operation, place: Along) -> Flow | tuple[Refinement, ...]:
        """The flow that gives the result in pieces along `place`; failing that, coarser loops that would."""
        key = step.kind, place
        if key not in self._by_place:
            axes = () if isinstance(step, Transfer) else self._program.axes(step.node)
            use = _use_for(axes, place)
            self._by_place[key] = tuple(_refinements(axes, place)) if use is None else self.using(step, use)
        return self._by_place[key]

    def using(self, step: Operation, use: AxisUse) -> Flow:
        if (step.kind, use) not in self._by_use:
            passage = _passage(self._program.axes(step.node)[use.axis], use)
            refinements: list[Refinement] = []
            trails = tuple(
                place and self._trail(operand, place, refinements)
                for operand, place in zip(step.operands, passage.inputs, strict=True)
            )
            self._by_use[step.kind, use] = Flow(passage, trails, tuple(refinements))
        return self._by_use[step.kind, use]

    def _trail(self, operand: Operand, place: Along, refinements: list[Refinement]) -> Trail:
        places, views, halo = [place], [], (0, 0)
        for view in operand.levels[:-1]:
            axes = self._program.axes(view)
            if (use := _use_for(axes, places[-1])) is None:
                refinements += _refinements(axes, places[-1])
                break
            passage = _passage(axes[use.axis], use)
            if passage.inputs[0] is None:
                break
            places.append(passage.inputs[0])
            views.append(passage)
            halo = added(halo, passage.halo)
        reaches = len(places) == len(operand.levels) and operand.levels[-1] is operand.storage
        return Trail(tuple(places), tuple(views), reaches, halo)
