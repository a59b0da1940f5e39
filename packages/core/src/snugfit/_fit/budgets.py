"""A budget as the user gave it, and what "auto" comes to on a device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from snugfit._errors import SnugfitError
from snugfit._host_memory import free_host_bytes
from snugfit._sizes import forgotten_unit_hint, parse_size

# The allocator's cached blocks split and scatter, and libraries load kernels and take workspaces as they go.
USABLE, _CUDA_RESERVE_BYTES = 0.85, 256 << 20


@dataclass(frozen=True)
class Budget:
    given: object
    fixed_bytes: int | None
    is_auto: bool

    @classmethod
    def parse(cls, value: object) -> Budget:
        word = value.strip().lower() if isinstance(value, str) else None
        return cls(value, None if word in ("auto", "min") else parse_size(value), word == "auto")

    def on(self, device: torch.device) -> int | None:
        """In bytes, now; None for "min"."""
        return max(int(free_bytes(device) * USABLE), 0) if self.is_auto else self.fixed_bytes

    @property
    def is_min(self) -> bool:
        return self.fixed_bytes is None and not self.is_auto

    @property
    def hint(self) -> str:
        return "" if self.fixed_bytes is None else forgotten_unit_hint(self.given)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        counters = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, live = (counters[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "allocated"))
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + reserved - _CUDA_RESERVE_BYTES, allowed) - live  # type: ignore[no-any-return]
    if device.type != "cpu" or (on_host := free_host_bytes()) is None:
        raise SnugfitError(f"budget='auto' cannot tell how much memory is free on {device}. Give a size.")
    return on_host
