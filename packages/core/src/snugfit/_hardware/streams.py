"""A device's streams. The CPU has none, and gets stand-ins with the same methods."""

from contextlib import nullcontext
from typing import Any

import torch


class _NoStream:
    """On the CPU, an operator has ended when it returns."""

    def record_event(self) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def wait_stream(self, other: object) -> None: ...

    def synchronize(self) -> None: ...


class _NoStreams:
    _only = _NoStream()

    @classmethod
    def Stream(cls, device: torch.device, priority: int = 0) -> _NoStream:
        return cls._only

    @staticmethod
    def set_device(device: torch.device) -> None: ...

    current_stream = Stream
    stream = nullcontext


def streams_of(device: torch.device) -> Any:
    return torch.cuda if device.type == "cuda" else _NoStreams
