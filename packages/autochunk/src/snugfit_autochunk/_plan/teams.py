"""Plans a graph whose collectives have to meet those of other ranks.

The first rank searches. The others take its order of operations, and with that its order of collectives and
what it recomputes, but choose their own loops. Their graphs may differ a little, as where a shorter shard is
padded. An operation that only they have runs when it is needed, and again if its operands have been made
anew.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from torch import fx

from snugfit import BudgetError, SnugfitError
from snugfit.internal.ranks import Team, is_ordered
from snugfit_autochunk._graphs import operator_of
from snugfit_autochunk._plan import building
from snugfit_autochunk._plan.planner import Planner
from snugfit_autochunk._recompute.segments import is_repeatable
from snugfit_autochunk._search.program import Operation, Program, Transfer
from snugfit_autochunk._search.select import Catalogue

Search = Callable[[Catalogue, int | None], building.Built | None]
_Entry = tuple[Hashable, tuple[int, int] | None]
"""An operation's name; and for a transfer, which of its results moves and which way."""
_MOST_RETREATS = 2


def is_true_of_any(team: Team | None, flag: bool) -> bool:
    return flag if team is None else any(team.collect(flag))


def largest_of(team: Team | None, number: int) -> int:
    return number if team is None else max(team.collect(number))


def in_step(team: Team | None, search: Search, host_bytes: int) -> Search:
    """On all ranks alike it gives a plan, or None, or raises `BudgetError`."""

    def together(catalogue: Catalogue, budget: int | None) -> building.Built | None:
        assert team is not None and budget is not None
        target = budget
        for attempt in range(_MOST_RETREATS + 2):
            own, refusal = None, None
            order: Any = None
            try:
                own = search(catalogue, target) if team.is_first else None
                order = own and _described(own)
            except BudgetError as error:
                refusal = str(error)
            order, refusal, peak = team.collect((order, refusal, own.facts.peak_bytes if own else 0))[0]
            if refusal:
                raise BudgetError(refusal)
            if order is None:
                return None
            own = own or _following(catalogue, order, [min(peak, budget), budget], host_bytes)
            excesses = team.collect(own.facts.peak_bytes - budget)
            if max(excesses) <= 0:
                return own
            if excesses[0] + budget > target:  # That was the smallest plan.
                break
            target = max(budget + excesses[0] - max(excesses), 0) if attempt < _MOST_RETREATS else 0
        raise BudgetError(building.reason_for(own.facts), minimum_bytes=budget + max(excesses))  # type: ignore[union-attr]

    return search if team is None else together


def _names(program: Program) -> dict[Operation, Hashable]:
    """An operation is known by the collective before it, and by how many of its kind have come since."""
    names: dict[Operation, Hashable] = {}
    anchor, counts = 0, Counter[str]()
    for step in program.operations:
        if is_ordered(step.node.target):
            anchor, counts = anchor + 1, Counter()
        counts[kind := operator_of(step.node).__name__] += 1
        names[step] = anchor, kind, counts[kind], is_ordered(step.node.target)
    return names


def _described(built: building.Built) -> list[_Entry]:
    program, (_, orders, stretches) = built.catalogue.program, built.decisions
    names = _names(program)
    makers = {result: (step, at) for step in program.operations for at, result in enumerate(step.results)}

    def entry(step: Operation) -> _Entry:
        if not isinstance(step, Transfer):
            return names[step], None
        maker, at = makers[step.node]
        return names[maker], (at, len(step.results))

    return [
        entry(program.step_at(at)) for each in stretches for at in orders[each.order][each.start : each.end]
    ]


def _following(
    catalogue: Catalogue, order: Sequence[_Entry], budgets: Sequence[int], host_bytes: int
) -> building.Built:
    """In the first of the budgets that it can meet; or its smallest plan."""
    orders = [catalogue.program.positions(_Follower(catalogue.program, order).steps)]
    planners = [Planner(catalogue, orders)]
    if host_bytes and (parking := Planner(catalogue, orders, host_bytes=host_bytes)).selector.can_park:
        planners.append(parking)
    fitting = (building.fastest(each, budget) for budget in budgets for each in planners)
    return next(filter(None, fitting), None) or building.last_resort(planners, budgets[-1])


class _Follower:
    def __init__(self, program: Program, order: Sequence[_Entry]) -> None:
        own = {name: step for step, name in _names(program).items()}
        theirs = {name for name, _ in order}
        if {name for name in own if name[-1]} != {name for name in theirs if name[-1]}:  # type: ignore[index]
            raise SnugfitError("The ranks' programs have different collectives. Give them like devices.")
        self._program, self.steps = program, list[Operation]()
        self._unnamed = {step for name, step in own.items() if name not in theirs}
        self._makers = {result: step for step in program.operations for result in step.results}
        self._ran: dict[Operation, int] = {}
        self._early: set[Operation] = set()
        """Those that were needed before their turn."""
        self._effects = [
            step for step in reversed(program.operations) if step in self._unnamed and step.has_effect
        ]
        self._places, self._away = {step: at for at, step in enumerate(program.operations)}, set[fx.Node]()
        for name, moved in order:
            if (step := own.get(name)) is None:
                continue
            if moved is not None:
                self._move(step, *moved)
            elif step in self._early:
                self._early.remove(step)
            elif not is_ordered(step.node.target) and self._awaits_a_collective(step):
                # Its namesake is another operation. It runs when it is needed.
                self._effects = sorted({*self._effects, *[step] * step.has_effect}, key=self._latest_first)
            elif step not in self._ran or is_repeatable(step):
                self._run(step)
        for step in (each for each in program.operations if each not in self._ran):
            self._run(step)

    def _latest_first(self, step: Operation) -> int:
        return -self._places[step]

    def _awaits_a_collective(self, step: Operation) -> bool:
        missing = self._ancestors(step, lambda each: each not in self._ran)
        return any(is_ordered(each.node.target) for each in missing)

    def _ancestors(self, step: Operation, counts: Callable[[Operation], bool]) -> Iterator[Operation]:
        """Those that count, and lead to it through others that do. Each comes once, by however many paths."""
        seen, waiting = set[Operation](), [step]
        while waiting:
            for each in self._sources(waiting.pop()):
                if each not in seen and counts(each):
                    seen.add(each)
                    waiting.append(each)
                    yield each

    def _move(self, step: Operation, at: int, back: int) -> None:
        storage = step.results[at] if at < len(step.results) else None
        if (
            storage
            and step in self._ran
            and self._program.can_move(storage)
            and (storage in self._away) == back
        ):
            self._away ^= {storage}
            self.steps.append(self._program.transfer(storage, back))

    def _run(self, step: Operation) -> None:
        while step.has_effect and self._effects and self._places[self._effects[-1]] < self._places[step]:
            if (effect := self._effects.pop()) not in self._ran:
                self._run(effect)
        for maker in self._sources(step):
            if maker not in self._ran and is_ordered(maker.node.target):
                raise SnugfitError(
                    f"The ranks' programs need {step.node} and {maker.node} in different orders."
                )
            if maker not in self._ran or self._is_stale(maker):
                self._early |= {maker} - self._unnamed
                self._run(maker)
        for storage in (each.storage for each in step.operands if each.storage in self._away):
            self._away.discard(storage)
            self.steps.append(self._program.transfer(storage, True))
        self._away.difference_update(step.results)
        self._ran[step] = len(self.steps)
        self.steps.append(step)

    def _sources(self, step: Operation) -> list[Operation]:
        read = (each for operand in step.operands for each in (operand.levels[-1], operand.storage))
        return [self._makers[each] for each in read if each in self._makers]

    def _is_stale(self, step: Operation) -> bool:
        def follows(each: Operation) -> bool:
            return each in self._unnamed and is_repeatable(each)

        steps = [step, *self._ancestors(step, follows)] if follows(step) else []
        return any(self._ran[source] > self._ran[each] for each in steps for source in self._sources(each))
