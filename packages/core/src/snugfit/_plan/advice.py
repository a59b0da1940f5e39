"""Near its smallest budget a call can become many times slower. This tells the user where that begins."""

from functools import cached_property, partial

from snugfit._graph.fitted import FittedGraph
from snugfit._plan.hooks import budget_for_time
from snugfit._plan.traces import Trace
from snugfit._text.sizes import format_size

_A_QUARTER_MORE = 1.25
CLIFF = 3.0
# A call that loses less is not worth a warning, whatever the ratio.
_NEGLIGIBLE_SECONDS = 1e-3


class BudgetAdvice:
    """It keeps the graph and not its trace, so a plan that holds it does not keep the model alive."""

    def __init__(self, trace: Trace, fuse: bool, host_bytes: int) -> None:
        self._search = partial(
            budget_for_time, trace.graph, trace.facts, trace.seconds * _A_QUARTER_MORE, fuse, host_bytes
        )
        self._least_bytes, self._most_bytes = trace.with_overheads(0), trace.peak_bytes
        self._constant_bytes = trace.capture.constant_bytes

    @cached_property
    def _found(self) -> int | None:
        return self._search()

    def text(self, least_bytes: int = 0) -> str:
        """A sentence, or nothing where no plugin knows. No budget below `least_bytes` works."""
        if self._found is None:
            return ""
        budget = min(
            max(self._found + self._constant_bytes, self._least_bytes, least_bytes), self._most_bytes
        )
        return (
            "The smallest budget that is predicted to cost at most a quarter more time is "
            f"{format_size(budget)} ({budget:,} bytes)."
        )


def slowdown_of(trace: Trace, fitted: FittedGraph) -> float | None:
    """None unless it is worth a warning."""
    is_steep = fitted.seconds > max(CLIFF * trace.seconds, trace.seconds + _NEGLIGIBLE_SECONDS)
    return fitted.seconds / trace.seconds if is_steep and trace.seconds else None
