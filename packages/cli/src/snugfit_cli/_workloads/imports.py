"""Puts off the slow imports that model libraries make in case they are needed, until they are."""

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

# They look whether a package is installed before they import it, so they need no ImportError.
_LIBRARIES = ("diffusers.", "transformers.")
# As (module, names taken from it). Those names must be of functions or modules. bitsandbytes takes 1.2 s, as
# it imports torch's compiler, and these parts of scipy take 0.8 s.
_STATEMENTS = {
    ("bitsandbytes", ()),
    ("scipy", ("integrate",)),
    ("scipy.optimize", ("linear_sum_assignment",)),
    ("scipy.stats", ()),
}


class _Deferred:
    """Stands for what `load` gives. It is in no `sys.modules`, so all other code gets the real thing."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        return getattr(self._load(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)


@contextmanager
def deferring_imports() -> Iterator[None]:
    plain = builtins.__import__

    def deferring(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        names = tuple(fromlist or ())
        # An import inside a function is made because it is needed.
        is_listed = (name, names) in _STATEMENTS and not level and globals and locals is globals
        if not (is_listed and globals["__name__"].startswith(_LIBRARIES)):
            return plain(name, globals, locals, names, level)

        def taken(key: str) -> _Deferred:
            return _Deferred(lambda: getattr(load(), key))

        load = cache(partial(plain, name, fromlist=names))
        return SimpleNamespace(**{key: taken(key) for key in names}) if names else _Deferred(load)

    builtins.__import__ = deferring
    try:
        yield
    finally:
        builtins.__import__ = plain
