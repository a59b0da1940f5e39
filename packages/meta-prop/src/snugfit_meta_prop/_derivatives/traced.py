"""The derivative of any operator, read from what autograd does on the meta device."""

from __future__ import annotations

from snugfit_meta_prop._derivatives.table import Linearised, Site


def traced(site: Site) -> Linearised | None:
    return None
