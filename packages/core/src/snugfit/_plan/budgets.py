"""A budget as the user gave it, and what "auto" comes to on a device."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from snugfit._hardware.devices import hardware
from snugfit._hardware.host_memory import free_host_bytes
from snugfit._text.sizes import forgotten_unit_hint, parse_size

# The allocator's cached blocks split and scatter.
USABLE = 0.85
_ZERO = re.compile(r"0+(\.0*)? *([kmgt]i?)?b?")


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


@dataclass(frozen=True)
class HostBudget:
    given: Any
    fixed_bytes: int | None
    """None for "auto"."""

    @classmethod
    def parse(cls, value: object) -> HostBudget:
        word = value.strip().lower() if isinstance(value, str) else None
        if (value == 0 and not isinstance(value, bool)) or _ZERO.fullmatch(word or ""):
            return cls(value, 0)
        return cls(value, None if word == "auto" else parse_size(value, what="host_budget"))

    def for_activations(self, device: torch.device) -> int:
        """In bytes, now."""
        if self.fixed_bytes is not None:
            return self.fixed_bytes
        free = (free_host_bytes() or 0) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return auto_host_bytes(device, int(free * USABLE))


def auto_host_bytes(device: torch.device, spare_bytes: int) -> int:
    """What a `host_budget` of "auto" gives activations: nothing where the device's memory is the host's."""
    # What is free differs in each process, and a stored plan is found by its budgets.
    return rounded_down(max(spare_bytes, 0), 2) if hardware(device).has_own_memory else 0


def rounded_down(size: int, leading_bits: int) -> int:
    spare = max(size.bit_length() - leading_bits, 0)
    return size >> spare << spare
