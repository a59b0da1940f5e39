"""An activation made in place reads its result in the backward pass, which the next layer keeps anyway."""

from __future__ import annotations

import torch

from snugfit_meta_prop._derivatives.table import Gradients, Linearised, Site, derivative

aten = torch.ops.aten


@derivative("leaky_relu.default")
def _leaky_relu(site: Site) -> Linearised | None:
    emit, slope = site.emit, site.call["negative_slope"]
    if not site.in_place or slope < 0:
        return None
    result = site.forward()

    def pull_back(cotangents: Gradients) -> Gradients:
        return [emit.one(aten.leaky_relu_backward.default, cotangents[0], result, slope, True)]

    return Linearised(result, pull_back)
