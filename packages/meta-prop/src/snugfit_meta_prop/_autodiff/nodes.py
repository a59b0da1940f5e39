"""The fields that only differentiation reads."""

from snugfit.internal.graphs import NodeInfo


class StepInfo(NodeInfo):
    position: int | None = None
    """That of the captured node which it stands for."""
    held_to: int = -1
    """The position until which the model's Python held it."""
    through_view: bool = False
    """It puts a write into a view back into its base."""
    is_upper_bound: bool = False
    """Autograd itself may do without it."""
