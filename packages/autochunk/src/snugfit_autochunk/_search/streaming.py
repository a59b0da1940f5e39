"""A loop can *stream* its large operands and results: they stay on the host, and only their pieces travel.

Each has a slot of one piece on the device. The next piece arrives, or the last one leaves, while the loop
works on this one.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.internal.devices import hardware
from snugfit.internal.memory import HIDDEN_COST
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import Along, TensorMetadata
from snugfit_autochunk._search.flow import Halo
from snugfit_autochunk._search.region import Host, Region

_MOST_GROUPS, _SMALL = 6, 32
# An H200's link carried 47 GiB/s one way, and 29 GiB/s each way at once.
_SECOND_WAY_SHARE = 0.6
# A copy with gaps takes as long as if each of its rows were this much longer.
_ROW_BYTES = 256


class Streamed(NamedTuple):
    whole: TensorMetadata
    place: Along
    halo: Halo
    is_read: bool

    def link_seconds(self, chunk: Any, device: torch.device) -> Any:
        """Of all its pieces. `chunk` may be an array."""
        whole, place, halo = in_numbers((self.whole, self.place, self.halo))
        unit_bytes = whole.stride[place.dim] * place.inner * whole.dtype.itemsize
        moved = whole.nbytes * (chunk + sum(halo) + _ROW_BYTES / unit_bytes) / chunk
        return moved / hardware(device).link_bytes_per_second


def stream_groups(region: Region, hosts: Mapping[int, Host]) -> list[dict[int, Streamed]]:
    """The values that could stream, in the order in which they are taken: the largest first.

    A result and the dead input whose memory it would take save nothing apart, and so are one group.
    """
    schedule, found = region.schedule, dict[int, Streamed]()
    for value, read in region.read_only_in_pieces():
        if schedule.born[value] < region.start and schedule.can_leave(value):
            found[value] = Streamed(schedule.program.value(schedule.nodes[value]), *read, is_read=True)
    for value in filter(schedule.can_leave, region.results):
        place = region.looped[schedule.born[value]].flow.passage.output
        assert place is not None
        found[value] = Streamed(schedule.program.value(schedule.nodes[value]), place, (0, 0), is_read=False)
    hosting = {host.value for host in hosts.values()}
    groups = [[value, hosts[value].value] if value in hosts else [value] for value in found.keys() - hosting]
    places = {value: at for at, value in enumerate(found)}
    groups = sorted(
        (group for group in groups if all(value in found for value in group)),
        key=lambda group: (-schedule.sizes[group[0]], len(group), places[group[0]]),
    )
    return [
        {value: found[value] for value in group}
        for group in groups[:_MOST_GROUPS]
        if schedule.sizes[group[0]] * _SMALL >= schedule.sizes[groups[0][0]]
    ]


def streamed_by(region: Region, count: int) -> dict[int, Streamed]:
    groups = stream_groups(region, region.hosts())[:count] if count else ()
    return {value: each for group in groups for value, each in group.items()}


def overlapped(compute_seconds: Any, down_seconds: Any, up_seconds: Any, trips: Any) -> Any:
    """The seconds of a loop with its copies. Each figure may be an array."""
    link = np.maximum(down_seconds, up_seconds) + _SECOND_WAY_SHARE * np.minimum(down_seconds, up_seconds)
    # Nothing hides the first piece's arrival, or the last one's departure.
    hidden = np.minimum(compute_seconds, link) * ((1 - HIDDEN_COST) * (1 - 1 / trips))
    return compute_seconds + link - hidden
