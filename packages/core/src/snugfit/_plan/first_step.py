"""What "auto" leaves free for an optimizer's state, which appears only after the first step."""

from snugfit._plan.budgets import USABLE
from snugfit._plan.traces import Analysed

_ADAM_MOMENTS = 2


class FirstStep:
    """`fit` is not told of the optimizer, so it expects Adam's. One plan then serves all the steps."""

    def __init__(self) -> None:
        self.is_over = False
        self._first_budget: int | None = None

    def state_bytes(self, source: Analysed) -> int:
        """Nothing once the loop has cleared the gradients: what its optimizer needs is then allocated."""
        has_stepped = self.is_over or (self._first_budget is not None and not source.adds_to_gradients)
        return 0 if has_stepped else _ADAM_MOMENTS * source.trained_bytes

    def left_of(self, budget: int, source: Analysed) -> int:
        """A loop may keep its gradients for good, so the state is taken from what was free at first."""
        if not (state := self.state_bytes(source)):
            return budget
        return min(budget, (self._first_budget or budget) - int(state * USABLE))

    def note_call(self, budget: int, source: Analysed) -> None:
        if source.trained_bytes:
            self.is_over = not self.state_bytes(source)
            self._first_budget = self._first_budget or budget
