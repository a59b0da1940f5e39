"""The states that a tensor in a chunk passes through."""

from enum import Enum, auto


class TensorState(Enum):
    FREE = auto()
    COMPUTE = auto()
    HOLD = auto()
    HOLD_AFTER_BWD = auto()
    READY_FOR_REDUCE = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and each operator on a weight needs six.


MOVES = {
    TensorState.FREE: (TensorState.HOLD, TensorState.COMPUTE),
    TensorState.HOLD: (TensorState.FREE, TensorState.COMPUTE),
    TensorState.COMPUTE: (TensorState.HOLD, TensorState.HOLD_AFTER_BWD),
    TensorState.HOLD_AFTER_BWD: (TensorState.COMPUTE, TensorState.READY_FOR_REDUCE),
    TensorState.READY_FOR_REDUCE: (TensorState.HOLD,),
}
