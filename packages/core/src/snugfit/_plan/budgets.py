"""A budget as the user gave it, and what "auto" comes to on a device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from snugfit._hardware.devices import hardware
from snugfit._text.sizes import forgotten_unit_hint, parse_size

# The allocator's cached blocks split and scatter.
USABLE = 0.85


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
        return max(int(hardware(device).free_bytes() * USABLE), 0) if self.is_auto else self.fixed_bytes

    @property
    def hint(self) -> str:
        return "" if self.fixed_bytes is None else forgotten_unit_hint(self.given)
