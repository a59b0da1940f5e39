"""A model and its inputs as a `torch.fx` graph, with no real activations."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from snugfit_fx_tracing._symbolic_trace import symbolic_trace

__all__ = ["symbolic_trace"]


def __getattr__(name: str) -> Any:
    # Loading the plugin should not import torch.
    if name == "symbolic_trace":
        from snugfit_fx_tracing._symbolic_trace import symbolic_trace

        return symbolic_trace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
