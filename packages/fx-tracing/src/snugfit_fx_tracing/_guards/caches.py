"""A library's `lru_cache`. It may gain entries, as einops's does for each shape, but not lose any."""

import functools
import gc
from types import FunctionType
from typing import Any

from snugfit_fx_tracing._provenance import is_library

CACHED_FUNCTION = type(functools.cache(int))
# A full cache of this size loses entries to make room. A smaller one may stand for a setting.
_LEAST_ROOMY = 64


def is_library_cache(value: Any) -> bool:
    inner = vars(value).get("__wrapped__") if type(value) is CACHED_FUNCTION else None
    return type(inner) is FunctionType and is_library(inner.__code__.co_filename)


def held_in(cache: Any) -> list[Any]:
    """Its keys, its results and its function, without the table that grows."""
    held = gc.get_referents(cache)
    table = next(each for each in reversed(held) if type(each) is dict and each is not vars(cache))
    is_linked = cache.cache_parameters()["maxsize"] is not None
    return [*(each for each in held if each is not table), *(() if is_linked else table.values())]


def misses_of(cache: Any) -> list[int]:
    return [cache.cache_info().misses] * bool(cache.cache_info().maxsize != 0)


def still_holds(earlier: list[Any], cache: Any) -> list[bool]:
    info = cache.cache_info()
    is_full = info.currsize == info.maxsize and info.currsize >= _LEAST_ROOMY
    return [is_full or set(map(id, earlier)) <= set(map(id, held_in(cache)))]
