"""Facts about a graph: shapes, storages, liveness, peak bytes, FLOPs, time and axis rules."""

from typing import TYPE_CHECKING, Any

import snugfit  # noqa: F401  (on an untested torch, it checks our modules as they are imported)

if TYPE_CHECKING:
    from snugfit_meta_prop._analysis.meta_info_prop import MetaInfoProp

__all__ = ["MetaInfoProp"]


def __getattr__(name: str) -> Any:
    # Loading the plugin should not import torch.
    if name == "MetaInfoProp":
        from snugfit_meta_prop._analysis.meta_info_prop import MetaInfoProp

        return MetaInfoProp
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
