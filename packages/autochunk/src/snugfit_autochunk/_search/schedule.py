"""One order of a program's operations, in which some may run more than once, and its memory."""

from collections.abc import Collection, Hashable, Sequence
from functools import cached_property

from torch import fx

from snugfit_autochunk._search.program import Operation, Program

LONGEST_LOOP = 64
"""In operations. A transformer layer has about 40."""
# In a call that takes derivatives, a loop may be longer if it could start nowhere nearer without leaving much
# whole. For other calls that search took up to twice as long, and found the same plans.
_LONGEST_WITH_NO_REST, _WIDE = 512, 3
# A result that is this many times smaller than the operands around it is not what a loop follows.
_NARROWING = 4


class Schedule:
    """A value is one result of one step, by number. A step reads the latest value of each storage.

    Cut `p` is the moment before step `p`. The steps may be only a stretch of the program: then the storages
    `given` count as alive at its start, those `kept` outlive it, and nothing else from outside counts.
    """

    def __init__(
        self,
        program: Program,
        steps: Sequence[Operation],
        given: Collection[fx.Node] = (),
        kept: Collection[fx.Node] | None = None,
    ) -> None:
        self.program, self.steps = program, steps
        kept = [operand.storage for operand in program.outputs] if kept is None else kept
        self.nodes = _from_outside(steps, kept)
        self.born = [-1] * len(self.nodes)
        self.dies = [-1 if node in given else len(steps) for node in self.nodes]
        """The last step that reads each value."""
        self.sizes = [program.size(node) * (node in given) for node in self.nodes]
        self.live = [sum(self.sizes)]
        latest = {node: value for value, node in enumerate(self.nodes)}
        self.reads: list[list[int]] = []
        self.makes: list[list[int]] = []
        for at, step in enumerate(steps):
            self.reads.append([latest[operand.storage] for operand in step.operands])
            for value in self.reads[at]:
                self.dies[value] = max(self.dies[value], at)
            own = [node for node in step.results if program.facts.nodes[node].storage is node]
            self.makes.append(list(range(len(self.nodes), len(self.nodes) + len(own))))
            latest.update(zip(own, self.makes[at], strict=True))
            self.nodes += own
            self.born += [at] * len(own)
            self.dies += [at] * len(own)
            self.sizes += map(program.size, own)
        for storage in kept:
            self.dies[latest[storage]] = len(steps)
        self._add_up()

    def earliest_start(self, end: int) -> int:
        """Of a loop that ends at this cut."""
        start = max(end - LONGEST_LOOP, 0)
        nearer = self.live[start : end - LONGEST_LOOP // 2] if self.program.takes_gradients else ()
        if min(nearer, default=0) > _WIDE * self.live[end]:
            narrow = (at for at in range(start, -1, -1) if self.live[at] <= _WIDE * self.live[end])
            if end - (further := next(narrow, 0)) <= _LONGEST_WITH_NO_REST:
                return further
        return start

    def overwritten(self, at: int) -> int | None:
        """The operand that step `at` writes its result into, as nothing reads it afterwards."""
        return next(
            (slot for slot in self.steps[at].overwrites if self.dies[self.reads[at][slot]] == at), None
        )

    def can_leave(self, value: int) -> bool:
        """Whether it may be on the host. What outlives the schedule would only have to come back."""
        return self._can_leave[value]

    @cached_property
    def _can_leave(self) -> list[bool]:
        lives = zip(self.nodes, self.born, self.dies, strict=True)
        return [born >= 0 and dies < len(self.steps) and self.program.can_move(n) for n, born, dies in lives]

    @cached_property
    def is_waist(self) -> list[bool]:
        """For each cut: that an element-wise step beside it does not lead to a better one."""
        return [True, *map(self._is_waist, range(1, len(self.steps))), True]

    def _is_waist(self, cut: int) -> bool:
        handed = [self.sizes[value] for value in self.makes[cut - 1] if value in self.reads[cut]]
        operands = [self.sizes[value] for value in (*self.reads[cut - 1], *self.reads[cut])]
        if max(handed, default=0) * _NARROWING <= max(operands, default=0):
            return True
        before, here, after = self.live[cut - 1 : cut + 2]
        passes = self.program.passes_loops
        return not (
            (after <= here and passes(self.steps[cut])) or (before < here and passes(self.steps[cut - 1]))
        )

    def _add_up(self) -> None:
        self.peaks: list[int] = []
        for at, step in enumerate(self.steps):
            made = sum(self.sizes[value] for value in self.makes[at])
            # The results of an operator with several are among its temporaries already.
            fresh = 0 if self.overwritten(at) is not None else step.facts.allocated_bytes
            self.peaks.append(self.live[at] + fresh + step.facts.cost.temporary_bytes)
            freed = sum(self.sizes[v] for v in {*self.reads[at], *self.makes[at]} if self.dies[v] == at)
            self.live.append(self.live[at] + made - freed)

    def signatures(self, streams: bool = False) -> list[int]:
        """Runs of steps with equal signatures allow the same loops, so repeated layers are searched once."""
        last_read: dict[int, int] = {}
        signatures = []
        for at, step in enumerate(self.steps):
            operands: list[Hashable] = []
            for value in self.reads[at]:
                born, node = self.born[value], self.nodes[value]
                origin = (
                    (min(at - born, LONGEST_LOOP + 1), self.makes[born].index(value)) if born >= 0 else None
                )
                again = min(at - last_read.get(value, -LONGEST_LOOP - 1), LONGEST_LOOP + 1)
                slot = self.reads[at - again].index(value) if again <= LONGEST_LOOP else None
                traits = self.sizes[value], self.dies[value] == at, self.program.is_owned(node)
                operands.append((origin, again, slot, traits))
                last_read[value] = at
            lives = tuple(min(self.dies[value] - at, LONGEST_LOOP + 1) for value in self.makes[at])
            leave = streams and tuple(map(self.can_leave, (*self.reads[at], *self.makes[at])))
            signatures.append(self.program.number((step.kind, tuple(operands), lives, leave)))
        return signatures

    def states(self) -> list[tuple[int, int, Hashable]]:
        """For each cut: operations done, repeats since the last new one, and what is done and alive.

        At cuts with equal states a plan may change from one schedule to another.
        """
        done: set[Operation] = set()
        finished, alive, repeats = 0, 0, 0
        states: list[tuple[int, int, Hashable]] = [(0, 0, None)]
        for at, step in enumerate(self.steps):
            repeats = repeats + 1 if step in done else 0
            if step not in done:
                done.add(step)
                finished += _fingerprint(step.node)
            alive += sum(_fingerprint(self.nodes[value]) for value in self.makes[at])
            ended = (value for value in {*self.reads[at], *self.makes[at]} if self.dies[value] == at)
            alive -= sum(_fingerprint(self.nodes[value]) for value in ended)
            states.append((len(done), repeats, (id(self),) if repeats else (finished, alive)))
        return states


def _from_outside(steps: Sequence[Operation], kept: Collection[fx.Node]) -> list[fx.Node]:
    made: set[fx.Node] = set()
    found: list[fx.Node] = []
    for step in steps:
        found += [operand.storage for operand in step.operands if operand.storage not in made]
        made.update(step.results)
    return list(dict.fromkeys([*found, *(storage for storage in kept if storage not in made)]))


def _fingerprint(node: fx.Node) -> int:
    """Sums of these tell sets of nodes apart, as string hashes are 64 well-mixed bits."""
    return hash(node.name)
