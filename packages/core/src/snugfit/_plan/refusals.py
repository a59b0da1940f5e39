"""What a user is told when a call cannot fit."""

from typing import Any

from snugfit._errors import BudgetError
from snugfit._plan.budgets import Budget
from snugfit._plan.traces import Analysed, Trace
from snugfit._text.sizes import format_size

_TRAINING = "\nGradients are on, so that covers the backward pass too. For inference, use torch.no_grad()."
_LOWER_BOUND = "That is a lower bound, as it has a gap, and the parts that follow may need more."
_WORTH_NAMING, _MOST_NAMED = 0.1, 3


def refusal(
    budget: Budget, source: Analysed, limit: int, minimum: int, held: int, details: str, is_whole: bool
) -> BudgetError:
    """`limit` and `minimum` are for `source` alone. The call's earlier parts hold `held` bytes besides."""
    given = f"{format_size(limit + held)}{' that is free' * budget.is_auto}"
    stored = _stored(source, minimum) if isinstance(source, Trace) else ""
    plain = format_size(source.peak_bytes + held)
    least = f"{format_size(minimum + held)} ({minimum + held:,} bytes)"
    needs = (
        f"The smallest budget that works is {least}; as it is, it needs {plain}."
        if is_whole
        else f"It needs at least {least}. {_LOWER_BOUND}"
    )
    return BudgetError(
        f"The call does not fit in {given}. {needs}{budget.hint}"
        f"{_TRAINING * source.differentiable}{stored}{details}",
        minimum_bytes=minimum + held,
    )


def _stored(trace: Trace, minimum: int) -> str:
    """A tensor that the model stores is a result too, which its author may not think of."""
    results: Any = trace.graph.output_node().args[0]
    known, sizes = trace.facts.nodes, {}
    for name, places in getattr(trace.capture, "stored", {}).items():
        storages = {known[results[at]].storage for at in places}
        sizes[name] = sum(known[each].allocated_bytes for each in storages)
    if not sizes or sum(sizes.values()) < _WORTH_NAMING * minimum:
        return ""
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
    named = ", ".join(f"{format_size(sizes[name])} in {name}" for name in largest[:_MOST_NAMED])
    return (
        f"\nThe call keeps {named}{' and more' * (len(largest) > _MOST_NAMED)}. "
        "What is stored in an attribute or a container must be made whole, so if nothing reads it later, "
        "clear it before the call returns."
    )
