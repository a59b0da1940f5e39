"""Lower bounds from putting a price on memory instead of a limit (Lagrangian relaxation).

For prices p[t] >= 0, a plan within the budget takes at least
`min over plans of (seconds + sum_t p[t] * (bytes[t] - budget))`, and for prices that sum to 1, its peak
is at least `min over plans of sum_t p[t] * bytes[t]`. Elimination finds either minimum. The best
prices come by column generation: they are the duals of the best mixture of the plans seen so far.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog

from snugfit_autoparallel._solver.elimination import Elimination
from snugfit_autoparallel._solver.parts import Array
from snugfit_autoparallel._solver.variables import Assignment, Variables

_MAX_ROUNDS = 100
_DAMPING = 0.7
_CONVERGED = 1e-5


@dataclass(frozen=True)
class Relaxation:
    """A bound on all plans, a bound on the plans that take each variable, and the plans met on the way."""

    bound: float
    floors: Array
    plans: list[Assignment]


def relax(
    variables: Variables,
    elimination: Elimination,
    budget: int | None,
    plans: Sequence[Assignment],
    deadline: float = math.inf,
    enough: float = 0.0,
) -> Relaxation:
    """Bounds the seconds within `budget`, or the peak if it is None. One of `plans` must fit.

    Stops early at a plan whose seconds, or peak, are at most `enough`.
    """
    plans = list(plans)
    if budget is None:
        costs = np.where(np.isinf(variables.seconds), np.inf, 0.0)
        prices = np.full(variables.step_count, 1 / variables.step_count)
    else:
        costs, prices = variables.seconds, np.zeros(variables.step_count)
    bound, best, best_prices = -math.inf, None, prices
    for _ in range(_MAX_ROUNDS):
        minimum = elimination.minimise(costs + variables.rent(prices))
        refund = float(prices.sum()) * (budget or 0)
        if best is None or minimum.value - refund > bound:
            bound, best, best_prices = minimum.value - refund, minimum, prices
        plan = variables.plan(minimum.choices)
        if math.isinf(plan.seconds):
            break
        is_repeat = any(plan.choices == other.choices for other in plans)
        plans.append(plan)
        if time.monotonic() > deadline or _best_value(plans, budget) <= max(bound * (1 + _CONVERGED), enough):
            break
        if (mixture := _mix(plans, budget)) is None:
            break
        value, new_prices = mixture
        if value - bound <= _CONVERGED * value or (is_repeat and np.array_equal(prices, new_prices)):
            break
        # The duals swing widely, so they are damped for as long as that turns up new plans.
        prices = new_prices if is_repeat else _DAMPING * best_prices + (1 - _DAMPING) * new_prices
    assert best is not None
    if math.isinf(bound):
        return Relaxation(bound, np.full(len(costs), np.inf), plans)
    return Relaxation(bound, elimination.floors(best) + (bound - best.value), plans)


def _best_value(plans: Sequence[Assignment], budget: int | None) -> float:
    if budget is None:
        return min(plan.peak_bytes for plan in plans)
    return min(plan.seconds for plan in plans if plan.peak_bytes <= budget)


def _mix(plans: Sequence[Assignment], budget: int | None) -> tuple[float, Array] | None:
    """The value of the best weighted mean of `plans`, and the price of a byte at each step there."""
    least = min(plan.peak_bytes for plan in plans)
    steps = sorted({step for plan in plans for step in plan.steps_over((budget or least) - 1)} or {0})
    unit_bytes = max(least, 1)
    rows = np.array([plan.bytes_by_step[steps] for plan in plans]).T / unit_bytes
    # The last variable is the peak.
    if budget is None:
        unit, costs, limit = float(unit_bytes), [0.0] * len(plans) + [1.0], None
    else:
        unit = min((plan.seconds for plan in plans if plan.seconds), default=1.0)
        costs, limit = [plan.seconds / unit for plan in plans] + [0.0], budget / unit_bytes
    result = linprog(
        costs,
        A_ub=np.column_stack([rows, -np.ones(len(steps))]),
        b_ub=np.zeros(len(steps)),
        A_eq=[[1.0] * len(plans) + [0.0]],
        b_eq=[1.0],
        bounds=[(0, None)] * len(plans) + [(0, limit)],
    )
    if not result.success:
        return None
    prices = np.zeros(len(plans[0].bytes_by_step))
    prices[steps] = np.maximum(-result.ineqlin.marginals, 0) * unit / unit_bytes
    if budget is None:
        prices /= max(prices.sum(), 1.0)
    return result.fun * unit, prices
