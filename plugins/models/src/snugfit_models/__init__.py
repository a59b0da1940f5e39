"""Example models for snugfit, written plainly, with no thought for memory."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snugfit_models._evoformer import Evoformer

__all__ = ["Evoformer"]


def __getattr__(name: str) -> object:
    # Loading the plugin imports this package, and must not import torch.
    if name == "Evoformer":
        from snugfit_models._evoformer import Evoformer

        return Evoformer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
