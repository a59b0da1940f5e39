"""The one account of memory and time, and the levers' curves."""

from snugfit._memory.curves import Curve, Point, combined
from snugfit._memory.launches import LoopCost, launches_in
from snugfit._memory.optimizers import (
    StepMemory,
    elementwise_keys,
    is_fused,
    plain_tensors,
    replica,
    state_bytes,
    step_memory,
    weight_memory,
    with_update,
)
from snugfit._memory.timeline import HIDDEN_COST, Memory, Stream, Task, Timeline, Use, total_seconds
