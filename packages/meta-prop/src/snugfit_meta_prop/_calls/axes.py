"""How one call divides."""

from collections.abc import Sequence
from functools import lru_cache

from snugfit.internal.effects import is_random, written_arguments
from snugfit.internal.operators import infer, instances
from snugfit.plugin import Axis, OpCall, TensorMetadata
from snugfit_meta_prop._tables.axes import RULES, pointwise
from snugfit_meta_prop._tables.operators import is_pointwise


@lru_cache(maxsize=1 << 14)
def axes_of(call: OpCall) -> Sequence[Axis] | None:
    rule = RULES.get(call.op) or (pointwise if is_pointwise(call.op) else None)
    if rule is None:
        return None
    # Pieces would draw other random numbers than the whole, or repeat a write.
    if is_random(call.op, call.args, call.kwargs) or written_arguments(call.op, call.args, call.kwargs):
        return ()
    output = next(instances(infer(call).output, TensorMetadata), None)
    if output is None or not output.numel:
        return ()
    return tuple(axis for axis in rule(call, output) if axis.size > 1)
