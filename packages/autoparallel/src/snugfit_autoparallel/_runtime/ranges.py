"""One sharding, and one plan on each rank, for the calls that differ only in their sizes.

The sharding is searched in numbers, at a corner above the call. Each rank then lowers it again with symbols,
and so has conditions of its own, such as that its shard is as long as the first rank's. A plan serves a call
if all the ranks' conditions hold.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from torch import fx

from snugfit import BudgetError
from snugfit.internal.calls import Sealed, unobserved, without_collections
from snugfit.internal.graphs import NodeInfo, retargeted
from snugfit.internal.planning import Backoff, Corner, SizeRange
from snugfit.internal.sizes import Conditions, Symbols, Values, mapped, sizes_in
from snugfit.internal.text import warn
from snugfit.plugin import Call
from snugfit_autoparallel._comm.attempt import Attempt
from snugfit_autoparallel._lower.local import LocalTrace
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._planning.search import ShardingProblem
from snugfit_autoparallel._runtime.lowering import LoweredCall, Lowering
from snugfit_autoparallel._spec import ShardingSpec
from snugfit_autoparallel._strategies.flow import DataFlow
from snugfit_autoparallel._strategies.strategies import carried_over

_HEADROOM, _MOST_HEADROOM, _MOST_PLANS = 1.5, 3.0, 8
# A call with less than this share of a corner's bytes would recompute and communicate far more than it needs.
_SMALLEST_SHARE = 1 / 6
# A size that comes this often in a row gets a plan of its own.
_REPEATS = 8
# An image's sides are halved again and again, so a corner keeps this much of the calls' evenness.
_EVENNESS = 64


class Ends(NamedTuple):
    """How a call's tensors come and go."""

    given: tuple[tuple[int, ShardingSpec], ...]
    """For each that comes divided: its place among them, and how it lies."""
    gathers: bool
    """The results are made whole."""


class ServedCall(NamedTuple):
    lowered: LoweredCall
    values: Values


@dataclass(eq=False)
class _Plan:
    corner: Corner
    terms: Hashable
    lowered: LoweredCall
    conditions: Conditions


class SplitRange(Sealed):
    flow: DataFlow
    """Of the call that the range began with."""

    def __init__(self, lowering: Lowering, ends: Ends, sizes: SizeRange, earlier: Sequence[Values]) -> None:
        self.sizes, self._lowering, self._ends, self._earlier = sizes, lowering, ends, earlier
        self._plans, self._backoff, self._headroom = list[_Plan](), Backoff(_MOST_PLANS), _HEADROOM
        self._latest, self._repeats = dict[str, int](), 0
        self._has_sized_functions, self._has_warned = _gives_sizes_to_functions(sizes.capture.graph), False
        self._by_any = lru_cache(self._agreed)
        NodeInfo(sizes.capture.graph.output_node()).forward_only = True

    def serve(self, call: Call, values: Values) -> ServedCall | None:
        """All of the team ask together. None where the call needs a plan of its own."""
        self._latest, self._repeats = dict(values), self._repeats * (values == self._latest) + 1
        if self._repeats > _REPEATS:
            return None
        if self._has_sized_functions:
            self._warn("the model passes a size to a custom autograd Function")
            return None
        if served := self._by_any(tuple(values.items()), self._lowering.owner.terms()):
            return served
        for top in self._tops(values) if self._backoff.is_due() else ():
            try:
                plan = self._planned(self.sizes.corner(call, top, self.flow.device))
            except BudgetError:
                self._headroom **= 0.5
                continue
            self._backoff.note_made(plan, values)
            if plan is None:
                break
            self._plans = [plan, *self._plans][:_MOST_PLANS]
            self._by_any.cache_clear()
            if served := self._by_any(tuple(values.items()), plan.terms):
                return served
        return None

    def _warn(self, cause: str) -> None:
        if not self._has_warned and self._lowering.team.is_first:
            warn(f"Each new size of this call is planned separately, because {cause}. Pad to a few sizes.")
        self._has_warned = True

    def _agreed(self, numbers: Iterable[tuple[str, int]], terms: Hashable) -> ServedCall | None:
        values, plans = dict(numbers), [each for each in self._plans if each.terms == terms]
        plans.sort(key=lambda each: sum(each.corner.extent.nbytes))
        own = [self._values_for(each, values) for each in plans]
        answers = self._lowering.team.collect([each is not None for each in own])
        for plan, found, *flags in zip(plans, own, *answers, strict=True):
            if found is not None and all(flags):
                self._backoff.note_use(plan, values)
                return ServedCall(plan.lowered, found)
        return None

    def _values_for(self, plan: _Plan, values: Values) -> Values | None:
        """What its code is to run with, if it serves the call on this rank."""
        extent, local = self.sizes.extent(values), plan.lowered.fitted
        is_near = extent.is_within(top := plan.corner.extent) and extent.share_of(top) >= _SMALLEST_SHARE
        if not (is_near and plan.conditions.hold_at(values)):
            return None
        assert local is not None and local.fitted is not None
        bound = local.fitted.at_sizes and local.fitted.at_sizes.bound(values)
        return {**values, **bound[0]} if bound else None

    def _tops(self, values: Values) -> list[Values]:
        """Above the calls so far, with sizes that divide as this call's do. Then the call's own."""
        sizes, ranks, seen = self.sizes, len(self._lowering.team.ranks), [*self._earlier, values]
        steps = {x: math.lcm(ranks, math.gcd(_EVENNESS * ranks, *(each[x] for each in seen))) for x in values}
        tops = (sizes.grown(x, self._headroom, steps) for x in (sizes.covering(values, seen, steps), values))
        near = (x for x in tops if sizes.extent(values).share_of(sizes.extent(x)) >= _SMALLEST_SHARE)
        self._earlier, top = seen[-_MOST_PLANS:], next(near, values)
        return [top, values] if top != values else [values]

    @without_collections()
    def _planned(self, corner: Corner) -> _Plan | None:
        """None if a rank cannot have symbols. Raises `BudgetError`."""
        lowering, (given, gathers) = self._lowering, self._ends
        problem = lowering.problem(DataFlow(corner, lowering.names, given=dict(given)), gathers)
        lowered = lowering.lowered(problem)
        plan, local = lowered.plan, lowered.fitted
        if local is None:
            return None
        with Attempt(lowering.team) as attempt:
            general, conditions = self._generalised(corner, problem, lowered.program, local)
            lowering.fit(problem, plan, local, attempt)
        if attempt.failure is not None:
            if attempt.failure.is_refusal:
                raise BudgetError(attempt.failure.reason)
            self._warn(f"planning for many failed with {attempt.failure.reason}")
            return None
        spare = (problem.budget_bytes or 0) / plan.peak_bytes
        self._headroom = min(self._headroom * spare, _MOST_HEADROOM) if spare > _HEADROOM else self._headroom
        return _Plan(corner, lowering.owner.terms(), LoweredCall(plan, general, local), conditions)

    def _generalised(
        self, corner: Corner, problem: ShardingProblem, program: RankProgram, local: LocalTrace
    ) -> tuple[RankProgram, Conditions]:
        lowering, symbols, source = self._lowering, Symbols(), corner.symbolic
        assert source is not None
        with unobserved(), symbols.followed():
            for name, value in source.values.items():
                symbols.new(name, value)
            graph = mapped(source.graph, symbols.adopted)
            if corner.graph is not corner.capture.graph:  # All of its tensors were stand-ins.
                graph = retargeted(graph, corner.device)[0]
            flow = DataFlow(corner, lowering.names, given=dict(self._ends.given), general=graph)
            chosen = carried_over(program.chosen, flow, problem.mesh)
            general = RankProgram(
                flow, chosen, lowering.manager, lowering.rank, problem.gathers, problem.fetches
            )
            local.generalise(general, source.values)
        return general, symbols.conditions()


def _gives_sizes_to_functions(graph: fx.Graph) -> bool:
    """A custom `Function`'s arguments keep the symbols of the model's trace, which no rank can follow."""
    functions = filter(None, (NodeInfo(node).function for node in graph.nodes))
    return any(sizes_in((each.apply.args, each.apply.kwargs)) for each in functions)
