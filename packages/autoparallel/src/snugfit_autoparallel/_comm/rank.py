"""One place in a mesh, and the groups that it belongs to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from snugfit.internal.calls import Sealed
from snugfit_autoparallel._comm.courier import Courier, Errand, Petition, digest
from snugfit_autoparallel._mesh import Mesh, check_device_mesh, collective_seconds

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


@dataclass(frozen=True)
class Rank(Sealed):
    """`groups` names the process group of each axis, and is empty while planning."""

    mesh_shape: tuple[int, ...]
    coordinate: tuple[int, ...]
    groups: tuple[str, ...] = ()
    links: Mesh | None = None

    @classmethod
    def of(cls, device_mesh: DeviceMesh, links: Mesh | None = None) -> Rank:
        """Its groups are snugfit's own, so its collectives cannot get between those of the user's code."""
        check_device_mesh(device_mesh)
        layout = device_mesh.mesh
        # Collectives order their pieces by rank in the group, and a group sorts its ranks.
        if any(bool((layout.diff(dim=axis) < 0).any()) for axis in range(layout.ndim)):
            raise ValueError(
                f"The ranks of a device mesh must ascend along each axis, but they are {layout.tolist()}. "
                "Make the mesh with init_device_mesh."
            )
        groups = (Courier.current().group(members(device_mesh, [axis])) for axis in range(layout.ndim))
        coordinate = tuple(device_mesh.get_coordinate() or ())
        return cls(tuple(layout.shape), coordinate, tuple(each.group_name for each in groups), links)

    def seconds(self, kind: str, axis: int, nbytes: int) -> float:
        return collective_seconds(self.links or Mesh(self.mesh_shape), kind, axis, nbytes)


def members(device_mesh: DeviceMesh, axes: Sequence[int]) -> list[list[int]]:
    """Of each group that spans these axes."""
    layout = device_mesh.mesh
    rows = layout.movedim(tuple(axes), tuple(range(-len(axes), 0))).reshape(
        -1, math.prod(layout.shape[x] for x in axes)
    )
    return [sorted(row) for row in rows.tolist()]


class Teammates(Sealed):
    """The ranks that share one batch. Implements `snugfit.internal.ranks.Team`."""

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        self._courier = courier = Courier.current()
        self.ranks = next(each for each in groups if courier.channel.rank in each)
        self.is_first = courier.channel.rank == self.ranks[0]
        self._group = None if courier.channel.is_alone else courier.group(groups, "gloo")

    def collect(self, value: T) -> list[T]:
        if self._group is None:
            return [value] * len(self.ranks)
        self._courier.ask(Petition(Errand.SHARE, digest(self.ranks), len(self.ranks)))
        return self._courier.channel.gathered(value, self._group)
