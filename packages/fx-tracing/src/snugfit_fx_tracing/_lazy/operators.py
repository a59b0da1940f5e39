"""What the recorder must know about operators, beyond their schemas."""

from typing import Any

import torch

from snugfit_fx_tracing._lazy import _torch_private as private


def _operators(names: str) -> frozenset[Any]:
    return frozenset(getattr(torch.ops.aten, name) for name in names.split())


EMPTY = _operators("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
"""The result holds nothing yet."""

READS_ONLY_SHAPE = _operators(
    "empty_like full_like ones_like rand_like randint_like randn_like zeros_like "
    "new_empty new_empty_strided new_full new_ones new_zeros"
)
"""Of `self`."""

_OVERWRITES_SELF = _operators(
    "bernoulli_ cauchy_ copy_ exponential_ fill_ geometric_ log_normal_ normal_ random_ uniform_ zero_"
)
_WRITES_WHEN_TRAINING = {torch.ops.aten.native_batch_norm: ("running_mean", "running_var")}
"""The schema does not say so."""


def writes(op: Any, arguments: dict[str, Any]) -> dict[str, bool]:
    """For each argument whose elements `op` writes, whether it does so without reading them."""
    if torch.Tag.inplace_view in op.tags:
        return {}
    blind = op.overloadpacket in _OVERWRITES_SELF
    written = {name: is_out or blind for name, is_out in private.written_arguments(op).items()}
    hidden = _WRITES_WHEN_TRAINING.get(op.overloadpacket, ()) if arguments.get("training") else ()
    return written | dict.fromkeys(hidden, False)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def may_need_data(op: Any) -> bool:
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
