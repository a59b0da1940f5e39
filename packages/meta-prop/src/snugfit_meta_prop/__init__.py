"""Facts about a graph: shapes, storages, liveness, peak bytes, FLOPs, time and axis rules."""

from typing import TYPE_CHECKING

from snugfit.internal.plugins import lazy_exports

if TYPE_CHECKING:
    from snugfit_meta_prop._analysis.meta_info_prop import MetaInfoProp

__all__ = ["MetaInfoProp"]


__getattr__ = lazy_exports("snugfit_meta_prop", {"_analysis.meta_info_prop": "MetaInfoProp"})
