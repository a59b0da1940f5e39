"""A model and its inputs as a `torch.fx` graph, with no real activations; a model with no real weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import snugfit  # noqa: F401  (on an untested torch, it checks our modules as they are imported)

if TYPE_CHECKING:
    from snugfit_fx_tracing._lazy.context import LazyInitContext
    from snugfit_fx_tracing._symbolic_trace import symbolic_trace

__all__ = ["LazyInitContext", "symbolic_trace"]

# Loading the plugin should not import torch.
_LAZY = {
    "LazyInitContext": "snugfit_fx_tracing._lazy.context",
    "symbolic_trace": "snugfit_fx_tracing._symbolic_trace",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
