"""Keeps CUDA's allocator from fragmenting a card that is nearly full.

It cuts a tensor from any cached segment that is large enough, and can give a segment back only when all of it
is free. So a few small gradients can hold gigabytes. Expandable segments give back single pages.

`max_split_size_mb` is no way out where they do not exist: set at run time, it makes torch free blocks that
were cut earlier, and which are still in use.
"""

import warnings
from functools import cache
from typing import NamedTuple

import torch

from snugfit._python.switches import Switch
from snugfit._torch_private import allocator_settings, set_allocator_settings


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


def _would_expand(settings: _Settings) -> bool:
    """A user who turns them off may need to, as for tensors that are sent to other processes."""
    return settings.expands or ("expandable_segments" not in settings.text and _can_expand())


def _expanding_if_able(settings: _Settings) -> _Settings:
    return _expanding(settings) if not settings.expands and _would_expand(settings) else settings


EXPANDING = Switch(_read, _write, _expanding_if_able)


def fragments() -> bool:
    """Whether a call must make do with segments of fixed sizes."""
    return is_caching() and not _would_expand(EXPANDING.as_the_user_has_it())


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
        return any(each["is_expandable"] for each in torch.cuda.memory_snapshot())
    except RuntimeError as error:
        return isinstance(error, torch.OutOfMemoryError)
    finally:
        hold.end()
