"""Near its smallest budget a call can become many times slower. This tells the user where that begins."""

from snugfit._graph.fitted import FittedGraph
from snugfit._plan.hooks import budget_for_time
from snugfit._plan.traces import Trace
from snugfit._text.sizes import format_size

_A_QUARTER_MORE = 1.25
CLIFF = 3.0
# A call that loses less is not worth a warning, whatever the ratio.
_NEGLIGIBLE_SECONDS = 1e-3


def advice_for(trace: Trace, fuse: bool, least_bytes: int = 0) -> str:
    """A sentence, or nothing where no plugin knows. No budget below `least_bytes` works."""
    if trace.capture.gap is not None:
        return ""
    if (found := budget_for_time(trace.graph, trace.facts, trace.seconds * _A_QUARTER_MORE, fuse)) is None:
        return ""
    budget = min(max(trace.with_overheads(found), least_bytes), trace.peak_bytes)
    return (
        "The smallest budget that is predicted to cost at most a quarter more time is "
        f"{format_size(budget)} ({budget:,} bytes)."
    )


def slowdown_of(trace: Trace, fitted: FittedGraph) -> float | None:
    """None unless it is worth a warning."""
    is_steep = fitted.seconds > max(CLIFF * trace.seconds, trace.seconds + _NEGLIGIBLE_SECONDS)
    return fitted.seconds / trace.seconds if is_steep and trace.seconds else None
