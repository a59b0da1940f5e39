"""An axis of a call that is spread over a mesh, and how the call's tensors then lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from snugfit.plugin import Along, Axis, OpCall
from snugfit_autoparallel._mesh import Mesh
from snugfit_autoparallel._spec import PARTIAL, REPLICATED, Placement, ShardingSpec, Split
from snugfit_autoparallel._strategies.axes import by_ring, is_summed, shares_statistics
from snugfit_autoparallel._strategies.flow import DataFlow, operands
from snugfit_autoparallel._strategies.windows import Slabs, last_shard


@dataclass(frozen=True)
class Cut:
    """One axis of a call, and the mesh axes that it is spread over."""

    axis: Axis
    place: int
    """Among the call's axes."""
    over: tuple[int, ...]
    slabs: Slabs | None = None
    """If the axis has a halo."""
    leaves_one_idle: bool = False

    def pieces(self, mesh: Mesh) -> int:
        return math.prod(mesh.shape[on] for on in self.over)


def cut_of(
    flow: DataFlow, node: fx.Node, axes: Sequence[Axis], place: int, over: tuple[int, ...], mesh: Mesh
) -> Cut | None:
    """None if the node cannot be cut so."""
    call, axis, pieces = flow.facts.nodes[node].call, axes[place], [mesh.shape[on] for on in over]
    assert call is not None
    if axis.halo is not None:
        ends = zip((call.inputs[0], flow.outputs(node)[0]), (axis.inputs[0], axis.output), strict=True)
        lengths: Any = tuple(value.shape[along.dim] for value, along in ends)  # type: ignore[union-attr]
        return Cut(axis, place, over, slabs) if (slabs := Slabs.of(axis, lengths, pieces)) else None
    is_idle = not last_shard(axis.size, pieces)
    if axis.apply is by_ring:
        # A ring gives a mask no gradient.
        mask_learns = any(map(flow.learns, operands(node)[3:]))
        if mask_learns or over[1:] or is_idle or not last_shard(call["key"].shape[2], pieces):
            return None
    return Cut(axis, place, over, None, is_idle)


def specs_of(
    call: OpCall, cuts: Sequence[Cut], mesh: Mesh
) -> tuple[tuple[ShardingSpec, ...], tuple[ShardingSpec, ...], ShardingSpec]:
    """Of the inputs, of their gradients, and of the output."""

    def spec(places: Sequence[Along | None], otherwise: Sequence[Placement]) -> ShardingSpec:
        placements: list[Placement] = [REPLICATED] * len(mesh.shape)
        for cut, place, other in zip(cuts, places, otherwise, strict=True):
            for on in cut.over:
                placements[on] = other if place is None else Split(place.dim, _unit(cut, place, mesh))
        return ShardingSpec(tuple(placements))

    places = [[cut.axis.inputs[at] for cut in cuts] for at in range(len(call.inputs))]
    inputs = tuple(spec(each, [REPLICATED] * len(cuts)) for each in places)
    summands = [REPLICATED if shares_statistics(call, cut.axis) else PARTIAL for cut in cuts]
    gradients = tuple(spec(each, summands) for each in places)
    sums = [PARTIAL if is_summed(cut.axis) else REPLICATED for cut in cuts]
    return inputs, gradients, spec([cut.axis.output for cut in cuts], sums)


def _unit(cut: Cut, place: Along, mesh: Mesh) -> int:
    is_even = place.inner == 1 or cut.slabs is not None or cut.axis.size % cut.pieces(mesh) == 0
    return 1 if is_even else int(place.inner)
