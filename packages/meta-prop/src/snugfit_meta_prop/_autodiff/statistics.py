"""A norm's running statistics, updated apart from the norm, so that the norm can be run again."""

from typing import Any

from torch import fx

from snugfit.internal.graphs import aten
from snugfit.internal.operators import positional
from snugfit_meta_prop._autodiff.versions import TrackingEmitter
from snugfit_meta_prop._ops.channel_norms import batch_moments

RUNNING_STATISTICS = {aten.batch_norm.default: False, aten.instance_norm.default: True}
"""Whether each sample has statistics of its own."""


def updated_statistics(
    emit: TrackingEmitter, op: Any, named: dict[str, Any]
) -> tuple[fx.Node, list[fx.Node]]:
    """The norm's result, and the new running mean and variance."""
    per_sample, source = RUNNING_STATISTICS[op], emit.value(named["input"])
    args, kwargs = positional(op, {**named, "running_mean": None, "running_var": None})
    if not source.numel:
        unchanged = (named["running_mean"], named["running_var"])
        return emit(op, *args, **kwargs), [each for each in unchanged if each is not None]
    count = source.numel // max(source.shape[1] * (source.shape[0] if per_sample else 1), 1)
    variance, mean = batch_moments(emit, emit.detached(named["input"]), per_sample)
    result, updated = emit(op, *args, **kwargs), []
    for name, moment, factor in (
        ("running_mean", mean, 1),
        ("running_var", variance, count / max(count - 1, 1)),
    ):
        if (old := named[name]) is not None:
            new = emit(aten.mul.Tensor, moment, factor)
            new = emit(aten.mean.dim, new, [0]) if per_sample else new
            wide = emit.cast(emit.detached(old), emit.value(new).dtype)
            updated.append(
                emit.cast(emit(aten.lerp.Scalar, wide, new, named["momentum"]), emit.value(old).dtype)
            )
    return result, updated
