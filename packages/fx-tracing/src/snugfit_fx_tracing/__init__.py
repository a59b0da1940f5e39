"""A model and its inputs as a `torch.fx` graph, with no real activations; a model with no real weights."""

from typing import TYPE_CHECKING

from snugfit.internal.plugins import lazy_exports

if TYPE_CHECKING:
    from snugfit_fx_tracing._lazy.context import LazyInitContext
    from snugfit_fx_tracing._symbolic_trace import symbolic_trace

__all__ = ["LazyInitContext", "symbolic_trace"]


__getattr__ = lazy_exports(
    "snugfit_fx_tracing", {"_lazy.context": "LazyInitContext", "_symbolic_trace": "symbolic_trace"}
)
