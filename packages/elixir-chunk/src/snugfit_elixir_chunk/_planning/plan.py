"""What `model.offload_plan` gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from snugfit.internal.memory import Memory, Timeline, Use
from snugfit.internal.text import (
    Bar,
    Placement,
    format_seconds,
    format_size,
    layout_fragment,
    placement_table,
)
from snugfit_elixir_chunk._layout import ChunkLayout, Place
from snugfit_elixir_chunk._planning.search import DISK_RATE

_ROWS = {
    "weights": [Use.WEIGHTS],
    "gradients": [Use.GRADIENTS],
    "optimizer state": [Use.OPTIMIZER_STATE],
    "cache and staging": [Use.WORKSPACE, Use.OPTIMIZER_TEMPORARIES],
    "activations, inputs, buffers": [Use.ACTIVATIONS, Use.INPUTS],
    "total": list(Use),
}


@dataclass(frozen=True, repr=False)
class OffloadPlan:
    """For one rank."""

    device_bytes: int
    """The predicted peak of all tensors on the device."""
    host_bytes: int
    step_seconds: float
    verified: bool
    """False if a part of the example call could not be traced."""
    _report: str = field(compare=False)
    _placements: Sequence[Placement] = field(compare=False, default=())
    _notes: Sequence[str] = field(compare=False, default=())
    _bars: Sequence[Bar] = field(compare=False, default=())
    _budget_bytes: int = field(compare=False, default=0)

    def __repr__(self) -> str:
        return self._report

    def _repr_html_(self) -> str:
        title = self._report.partition("\n")[0]
        return layout_fragment(title, self._bars, self._budget_bytes, self._placements, self._notes)


def describe(
    timeline: Timeline,
    device: torch.device,
    world: int,
    budget_bytes: int,
    unverified: Sequence[str],
    notes: Sequence[str],
) -> OffloadPlan:
    rows = [
        Placement(name, timeline.peak_bytes(*uses), timeline.peak_bytes(*uses, memory=Memory.HOST))
        for name, uses in _ROWS.items()
    ]
    notes = [
        *notes,
        f"Predicted step time: {format_seconds(timeline.wall_seconds)}.",
        *(f"Unverified: {reason}." for reason in unverified),
    ]
    lines = [
        f"Offload plan for {device}" + f", one of {world} ranks" * (world > 1),
        *placement_table(rows),
        *notes,
    ]
    bars = [
        Bar(
            f"on the {memory.value}",
            tuple(
                (name, timeline.at_peak(*uses, memory=memory))
                for name, uses in _ROWS.items()
                if name != "total"
            ),
            is_host=memory is Memory.HOST,
        )
        for memory in Memory
    ]
    peaks = timeline.peak_bytes(), timeline.peak_bytes(memory=Memory.HOST)
    return OffloadPlan(
        *peaks, timeline.wall_seconds, not unverified, "\n".join(lines), rows, notes, bars, budget_bytes
    )


def notes_on(layout: ChunkLayout) -> list[str]:
    away = [each for each in layout.places if each.state is Place.HOST]
    by_cpu, block = sum(each.is_updated_by_cpu for each in away), format_size(layout.packing.block_bytes)
    pairs = zip(layout.packing.chunks, layout.places, strict=True)
    mapped = sum(chunk.nbytes for chunk, at in pairs if at.values is Place.DISK)
    return [
        f"{len(layout.places)} chunks; a cache of {layout.blocks} blocks of {block}.",
        *[f"State on the host, at first: {len(away) - by_cpu} chunks streamed, {by_cpu} updated by the CPU."]
        * bool(away),
        *[
            f"Frozen weights on the disk, mapped from their files: {format_size(mapped)}. "
            f"They are taken to be read at {format_size(DISK_RATE)}/s."
        ]
        * bool(mapped),
        *[f"Large weights that are read from the host in pieces: {format_size(layout.oversize_bytes)}."]
        * bool(layout.oversize_bytes),
    ]
