"""What `model.offload_plan` gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from snugfit._sizes import format_size
from snugfit._tables import format_seconds, table
from snugfit_elixir_chunk._planning.layout import Place
from snugfit_elixir_chunk._planning.search import Choice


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

    def __repr__(self) -> str:
        return self._report


def describe(
    choice: Choice,
    device: torch.device,
    world: int,
    beside_bytes: int,
    unverified: Sequence[str],
    notes: Sequence[str],
) -> OffloadPlan:
    layout = choice.layout
    sizes = {name: [0, 0] for name in ("weights", "gradients", "optimizer state")}
    for chunk, at in zip(layout.packing.chunks, layout.places, strict=True):
        for name, place, size in (
            ("weights", at.values, chunk.nbytes),
            ("gradients", at.gradients, chunk.nbytes * chunk.kind.has_gradient),
            ("optimizer state", at.state, chunk.size * chunk.kind.state_bytes),
        ):
            sizes[name][place is Place.HOST] += size if place is Place.WHOLE else size // world
    totals = [choice.device_bytes, choice.host_bytes]
    sizes["cache and staging"] = [
        total - sum(each[side] for each in sizes.values()) for side, total in enumerate(totals)
    ]
    sizes["activations, inputs, buffers"] = [beside_bytes, 0]
    sizes["total"] = [choice.device_bytes + beside_bytes, choice.host_bytes]
    rows = [("", "device", "host"), *((name, *map(format_size, pair)) for name, pair in sizes.items())]
    away = [each for each in layout.places if each.state is Place.HOST]
    by_cpu = sum(each.is_updated_by_cpu for each in away)
    block = format_size(layout.packing.block_bytes)
    lines = [
        f"Offload plan for {device}" + f", one of {world} ranks" * (world > 1),
        *table(rows, "<>>"),
        f"{len(layout.places)} chunks; a cache of {layout.blocks} blocks of {block}.",
        *[f"State on the host, at first: {len(away) - by_cpu} chunks streamed, {by_cpu} updated by the CPU."]
        * bool(away),
        f"Predicted step time: {format_seconds(choice.seconds)}.",
        *notes,
        *(f"Unverified: {reason}." for reason in unverified),
    ]
    return OffloadPlan(sizes["total"][0], choice.host_bytes, choice.seconds, not unverified, "\n".join(lines))
