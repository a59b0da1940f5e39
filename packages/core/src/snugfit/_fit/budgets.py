"""A budget as the user gave it, and what "auto" comes to on a device."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit._errors import SnugfitError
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
    known = [size for size in (_host_available(), *_container_available()) if size is not None]
    if device.type != "cpu" or not known:
        raise SnugfitError(f"budget='auto' cannot tell how much memory is free on {device}. Give a size.")
    return min(known)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _field(text: str, name: str) -> int | None:
    _, found, rest = f"\n{text}".partition(f"\n{name}")
    return int(rest.split(maxsplit=1)[0]) if found else None


def _host_available() -> int | None:
    if (kibibytes := _field(_read("/proc/meminfo"), "MemAvailable:")) is not None:
        return kibibytes << 10
    try:
        # macOS reports only the total; half of it is a cautious guess at what can be had.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    except (AttributeError, ValueError, OSError):
        return None


def _container_available() -> list[int]:
    """Under cgroups v2 and v1. Files that are cached but idle are given back on demand."""
    found = []
    for folder, limit, usage, idle in (
        ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file "),
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "),
    ):
        if (most := _read(f"{folder}/{limit}").strip()).isdigit():
            used = int(_read(f"{folder}/{usage}") or 0) - (_field(_read(f"{folder}/memory.stat"), idle) or 0)
            found.append(int(most) - used)
    return found
