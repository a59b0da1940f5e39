"""How to see into objects that are written in C, and which of them hold nothing that can change."""

import functools
import gc
import logging
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

Reader = Callable[[Any], Iterable[Any]]
_CACHED_FUNCTION = type(functools.cache(int))
_DICT_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_INERT_MODULES = {"builtins", "functools", "operator", "pathlib", "typing", "torch"}
_INERT_MODULES |= {"_abc", "_multiprocessing", "_thread", "pybind11_builtins"}


def _referent(proxy: Any) -> Any:
    try:
        return proxy.__reduce_ex__.__self__
    except ReferenceError:
        return None


_HOLDERS: dict[type, Reader] = {
    weakref.ref: lambda each: [weakref.ref.__call__(each)],
    **dict.fromkeys(weakref.ProxyTypes, lambda each: [_referent(each)]),
    **dict.fromkeys(_DICT_VIEWS, gc.get_referents),
    types.BuiltinMethodType: lambda each: [each.__self__],
    types.MethodWrapperType: lambda each: [each.__self__],
    threading.local: lambda each: [threading.local.__getattribute__(each, "__dict__")],
}
"""What each of these gives access to is state like any other."""

_READERS: dict[type, Reader] = {
    # Each thread has a dict of its own.
    threading.local: lambda each: [part for item in vars(each).items() for part in item],
    # Each hit changes the order.
    _CACHED_FUNCTION: lambda each: sorted(gc.get_referents(each), key=id),
    logging.Logger: lambda each: [each.level, each.getEffectiveLevel(), each.disabled, each.manager.disable],
    # A view of it would keep its referent alive.
    weakref.ref: lambda each: [id(weakref.ref.__call__(each))],
}


def _checksum(value: Any) -> list[int]:
    with memoryview(value) as view:
        return [view.nbytes, zlib.crc32(view.tobytes())]


def _for_class(table: dict[type, Reader], value: object) -> Reader | None:
    return next((table[each] for each in type(value).__mro__ if each in table), None)


def held_by(value: object) -> Iterable[Any] | None:
    read = _for_class(_HOLDERS, value)
    return read and read(value)


def reader_of(value: Any) -> Reader | None:
    """What gives the state of `value`, if Python can read it."""
    if read := _for_class(_READERS, value):
        return read
    try:
        memoryview(value).release()
    except (TypeError, ValueError, BufferError):
        return None
    return _checksum


def is_inert(value: object) -> bool:
    """It is code, or it is compared by value, or it is a handle such as a lock or a stream."""
    kind = type(value)
    is_code = (callable(value) and hasattr(value, "__name__")) or hasattr(kind, "__get__")
    is_value = kind.__hash__ not in (None, object.__hash__)
    return is_code or is_value or kind.__module__.partition(".")[0] in _INERT_MODULES
