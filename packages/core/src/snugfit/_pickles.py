"""Lets released pickles open. A pickle names each class by the module that it was in."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "snugfit._call.objects": "snugfit._python.objects",
    "snugfit._fit": "snugfit._run",
    "snugfit._fit.outputs": "snugfit._run.outputs",
    "snugfit._fit.plan": "snugfit._plan.report",
    "snugfit._graph.values": "snugfit._operators.values",
    "snugfit._picture.data": "snugfit._picture.contents",
    "snugfit_elixir_chunk._pool": "snugfit_elixir_chunk._chunks.pool",
    "snugfit_elixir_chunk._states": "snugfit_elixir_chunk._chunks.states",
}
_RENAMED = {"Timeline": "Track", "Region": "LoopSpan"}


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        module = sys.modules[old] = ModuleType(old)
        vars(module).update(__file__=__file__, __getattr__=partial(_find, new))


def _find(module: str, name: str) -> Any:
    if name.startswith("__"):  # Tools that look through all modules must not import anything.
        raise AttributeError(name)
    return getattr(import_module(module), _RENAMED.get(name, name))
