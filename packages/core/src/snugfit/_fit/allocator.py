"""Keeps CUDA's allocator from fragmenting a card that is nearly full.

It cuts a tensor from any cached segment that is large enough, and can give a segment back only when all of it
is free. So a few small gradients can hold gigabytes. Expandable segments give back single pages. Where they
do not exist, large segments are never cut, so that each can be given back as soon as its tensor dies.
"""

from __future__ import annotations

import warnings
from functools import cache
from typing import NamedTuple

import torch

from snugfit._call.switches import Switch
from snugfit._torch_private import allocator_settings, set_allocator_settings

_LARGEST_CUT_MIB = 64


class _Settings(NamedTuple):
    text: str
    """As in `PYTORCH_ALLOC_CONF`. Each new text resets some options, so it must repeat the user's."""
    expands: bool

    def with_option(self, option: str) -> str:
        return ",".join(filter(None, (self.text.strip(" ,"), option)))


def _read() -> _Settings:
    return _Settings(*allocator_settings())


def _write(settings: _Settings) -> None:
    set_allocator_settings(settings.with_option(f"expandable_segments:{settings.expands}"))
    set_allocator_settings(settings.text)


def _expanding(settings: _Settings) -> _Settings:
    return _Settings(settings.with_option("expandable_segments:True"), True)


def _unfragmenting(settings: _Settings) -> _Settings:
    if settings.expands:
        return settings
    # A user who turns them off may need to, as for tensors that are sent to other processes.
    if "expandable_segments" not in settings.text and _can_expand():
        return _expanding(settings)
    if "max_split_size_mb" in settings.text:
        return settings
    return _Settings(settings.with_option(f"max_split_size_mb:{_LARGEST_CUT_MIB}"), False)


UNFRAGMENTED = Switch(_read, _write, _unfragmenting)


def is_caching() -> bool:
    """The other allocators have no such settings, and the driver's pools move pages by themselves."""
    return torch.cuda.get_allocator_backend() == "native"


def expands_now() -> bool:
    return is_caching() and _read().expands


@cache
def _can_expand() -> bool:
    """Windows ignores the setting with a warning, and some virtual cards fail on it. So it is tried."""
    hold, stream = Switch(_read, _write, _expanding).hold(), torch.cuda.Stream(priority=-1)
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings(action="ignore"):
            torch.empty(1, device="cuda")
        return any(each["is_expandable"] for each in torch.cuda.memory_snapshot())  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError)
    finally:
        hold.end()
