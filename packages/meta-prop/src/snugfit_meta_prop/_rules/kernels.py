"""The axes of our own kernels."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from snugfit.plugin import Axis, OpCall, TensorMetadata
from snugfit_meta_prop._rules.table import pointwise, rule

ours = torch.ops.snugfit


@rule([ours.keyed_mask.default])
def _keyed_mask(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return pointwise(call, output)
