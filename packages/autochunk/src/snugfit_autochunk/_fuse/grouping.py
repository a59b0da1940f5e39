"""Chooses the operations that become one kernel.

From each operation that is not yet in a group, it looks a little way ahead, and takes in every later one that
touches the same tensors and does not slow the kernel. What lies between moves before the group, or after it
if it must. Of the groups met on the way, the one that saves most time within the budget is kept.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, cast

from torch import fx

from snugfit.internal.layouts import same_layout
from snugfit_autochunk._fuse.groups import Designs, Example, KernelGroup, can_join, group_of
from snugfit_autochunk._fuse.memory import StorageOrigins
from snugfit_autochunk._fuse.ordering import Ancestry, Item, MemoryInUse, item_of, merged
from snugfit_autochunk._generate.design import Design
from snugfit_autochunk._generate.indices import NotFusibleError
from snugfit_autochunk._search.program import Operation, Program

_FURTHEST, _MOST_PASSED = 64, 12
# In one call of the plan. A kernel takes about a second to compile.
_LEAST_SAVED_SECONDS = 15e-6
# An operation may slow the kernel by this share of its own time, as those after it may gain from it.
_TOLERATED_LOSS = 0.5
# A tensor with this many times fewer elements than an operation's largest is a weight or a statistic.
_MINOR = 8


class _Candidate(NamedTuple):
    members: int
    """As bits, by their places after the first."""
    followers: int
    saved_seconds: float
    """Against a kernel for each member, where that is faster than torch's."""
    seconds: float


class Grouping:
    def __init__(
        self, program: Program, places: StorageOrigins, designs: Designs, limit: float, runs: int
    ) -> None:
        self.program, self._places, self._designs = program, places, designs
        self._limit, self._least_saved = limit, _LEAST_SAVED_SECONDS / runs
        self._items = [item_of(program, places, step) for step in program.operations]
        self._free = {x for x in self._items if can_join(program, places, cast(Operation, x.work))}
        usage, self._held = MemoryInUse(program, self._items), {}
        for item in self._items:
            self._held[item.work] = usage.live_bytes
            usage.pass_over(item)
        self._usage, self._major = MemoryInUse(program, self._items), cache(self._large_storages)
        self._alone = cache(self._fastest_alone)

    def held_beside(self, step: Operation) -> int:
        return self._held[step]

    def run(self, examples: Sequence[Example]) -> list[Operation | KernelGroup]:
        """A group must make the same kernel at all the `examples`."""
        items, at = self._items, 0
        while at < len(items):
            window = items[at : at + _FURTHEST]
            found = sorted(self._candidates(window), key=lambda each: -each.saved_seconds)
            worthy = (x for x in found if _seconds(window, x.members) - x.seconds >= self._least_saved)
            if order := next(filter(None, (self._taken(window, each, examples) for each in worthy)), None):
                items[at : at + window.index(order[1]) + 1] = order[0]
            else:
                self._usage.pass_over(items[at])
                at += 1
        return [item.work for item in items]

    def _large_storages(self, item: Item) -> set[fx.Node]:
        step = cast(Operation, item.work)
        nodes = [*(operand.node for operand in step.operands), *step.results]
        counts = {self.program.facts.nodes[x].storage: self.program.value(x).numel for x in nodes}
        return {storage for storage, count in counts.items() if count * _MINOR > max(counts.values())}

    def _candidates(self, window: Sequence[Item]) -> Iterator[_Candidate]:
        if window[0] not in self._free:
            return
        (ancestry := Ancestry()).add(window[0])
        if (best := self._tried(window, ancestry, 1)) is None:
            return
        yield best
        doubtful = 0  # What slowed the kernel, but may not with the next one: as with two halves of a tensor.
        for at, item in enumerate(window[1:], 1):
            if item.is_wall or at - best.members.bit_length() >= _MOST_PASSED:
                return
            ancestry.add(item)
            additions = self._additions(window, at, best.members) if item in self._free else []
            for added in [*additions, *(each | doubtful for each in additions[:1] if doubtful)]:
                if (found := self._tried(window, ancestry, best.members | added)) is None:
                    continue
                if found.saved_seconds > best.saved_seconds - _TOLERATED_LOSS * self._apart(window, added):
                    best, doubtful = found, doubtful & ~added
                    yield best
                    break
                doubtful = added if added in additions else doubtful

    def _additions(self, window: Sequence[Item], at: int, members: int) -> list[int]:
        """The operation with those that make its large operands, and alone; if it touches the members."""
        added, wanted = 1 << at, set(self._major(window[at]))
        for earlier in reversed(range(at)):
            item = window[earlier]
            if item in self._free and not members >> earlier & 1 and wanted.intersection(item.made):
                added, wanted = added | 1 << earlier, wanted.union(self._major(item))
        touched = self._touched(window, members).union(*(each.made for each in _chosen(window, members)))
        return [each for each in dict.fromkeys([added, 1 << at]) if touched & self._touched(window, each)]

    def _touched(self, window: Sequence[Item], members: int) -> set[fx.Node]:
        return {storage for item in _chosen(window, members) for storage in self._major(item)}

    def _tried(self, window: Sequence[Item], ancestry: Ancestry, members: int) -> _Candidate | None:
        if (followers := ancestry.followers(members)) is None:
            return None
        if (found := self._designed(_chosen(window, members), {})) is None:
            return None
        seconds = found[1].outcome.cost.seconds
        return _Candidate(members, followers, self._apart(window, members) - seconds, seconds)

    def _apart(self, window: Sequence[Item], members: int) -> float:
        return sum(map(self._alone, _chosen(window, members)))

    def _fastest_alone(self, item: Item) -> float:
        found, seconds = self._designed([item], {}), _seconds([item], 1)
        return seconds if found is None else min(seconds, found[1].outcome.cost.seconds)

    def _designed(
        self, items: Sequence[Item], overwritten: dict[fx.Node, fx.Node]
    ) -> tuple[KernelGroup, Design] | None:
        own, readers = Counter(each for item in items for each in item.storages), self._usage.readers
        members = [cast(Operation, each.work) for each in items]
        try:
            group = group_of(self.program, self._places, members, lambda x: readers[x] > own[x], overwritten)
        except NotFusibleError:
            return None
        design = self._designs.of(group, Example(self.program.facts))
        return None if design is None else (group, design)

    def _taken(
        self, window: Sequence[Item], candidate: _Candidate, examples: Sequence[Example]
    ) -> tuple[list[Item], Item] | None:
        """The new order up to its last member, if it fits; and that member."""
        items, followers = _chosen(window, candidate.members), _chosen(window, candidate.followers)
        leaders = [
            x for x in window[: candidate.members.bit_length()] if x not in items and x not in followers
        ]
        if (found := self._designed(items, {})) is None or not self._holds(*found, examples):
            return None
        (group, design), overwritten = self._overwriting(found, items, leaders, examples)
        item = merged(group, items, overwritten, design.outcome.cost.temporary_bytes)
        gone = Counter(each for one in items for each in one.storages)
        gone.subtract(item.storages)
        if self._usage.peak_bytes(order := [*leaders, item, *followers], gone.copy()) > self._limit:
            return None
        self._usage.readers.subtract(gone)
        return order, items[-1]

    def _overwriting(
        self,
        found: tuple[KernelGroup, Design],
        items: list[Item],
        leaders: list[Item],
        examples: Sequence[Example],
    ) -> tuple[tuple[KernelGroup, Design], list[fx.Node]]:
        """With each result written over an operand that nothing reads afterwards, where that is safe."""
        program, chosen = self.program, dict[fx.Node, fx.Node]()
        read, made = (
            Counter(x for one in (*leaders, *items) for x in one.storages),
            {x for i in items for x in i.made},
        )
        operands = (operand for step in found[0].members for operand in step.operands)
        dead = [
            x for x in operands if x.storage not in made and read[x.storage] == self._usage.readers[x.storage]
        ]
        for result in found[0].results:
            for view in dict.fromkeys(level for each in dead for level in each.levels):
                if not program.may_hold(view, result):
                    continue
                if (other := self._designed(items, {**chosen, result: view})) and self._holds(
                    *other, examples
                ):
                    found, chosen[result] = other, view
                    break
        return found, [program.facts.nodes[view].storage for view in chosen.values()]

    def _holds(self, group: KernelGroup, design: Design, examples: Sequence[Example]) -> bool:
        """Where it makes a kernel, that is the same one, and gives the layouts that the plan expects."""
        for example in examples:
            if (other := self._designs.of(group, example)) is None:
                if any(each.into is not None for each in group.recipe.outputs):
                    return False
                continue
            pairs = zip(other.outputs, group.results, strict=True)
            if other.source.fixed != design.source.fixed or not all(
                same_layout(layout, example.facts.nodes[node].value) for (_, layout, _), node in pairs
            ):
                return False
        return True


def _chosen(window: Sequence[Item], bits: int) -> list[Item]:
    return [window[at] for at in range(bits.bit_length()) if bits >> at & 1]


def _seconds(window: Sequence[Item], bits: int) -> float:
    return sum(cast(Operation, each.work).facts.cost.seconds for each in _chosen(window, bits))
