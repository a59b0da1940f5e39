"""The axes of our own kernels."""

from __future__ import annotations

import torch

from snugfit_meta_prop._rules.table import pointwise, rule

ours = torch.ops.snugfit

rule([ours.keyed_mask.default])(pointwise)
