"""A program's operations as things that can change places, and the memory that an order of them takes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from torch import fx

from snugfit.internal.effects import is_foreign, is_random
from snugfit.internal.graphs import NodeInfo, give_gradient
from snugfit.internal.sizes import LEARNING
from snugfit_autochunk._fuse.groups import KernelGroup
from snugfit_autochunk._fuse.memory import StorageOrigins
from snugfit_autochunk._search.program import Operation, Program

_EFFECTS = "effects"
"""What all random operators and transfers write, so that they keep their order."""


@dataclass(frozen=True, eq=False)
class Item:
    work: Operation | KernelGroup
    storages: frozenset[fx.Node]
    """Those that it keeps alive."""
    made: Sequence[fx.Node]
    reads: frozenset[Hashable]
    writes: frozenset[Hashable]
    extra_bytes: int
    """What it allocates while it runs."""
    spares: frozenset[fx.Node] = frozenset()
    """It allocates nothing if it is the last to read one of these."""
    is_wall: bool = False
    """Nothing is moved across it."""


def item_of(program: Program, places: StorageOrigins, step: Operation) -> Item:
    node, call = step.node, step.facts.call
    storages = frozenset(operand.storage for operand in step.operands)
    reads = {*(places.origin(x).storage for x in storages), *(x.levels[-1] for x in step.operands)}
    writes = {node, *step.results, *(places.origin(each).storage for each in step.facts.writes)}
    if call is None:
        is_wall, has_effect = node.target is not give_gradient and NodeInfo(node).transfer is None, True
    else:
        is_wall = is_foreign(call.op) or call.op in LEARNING or not call.op._schema.returns
        has_effect = is_random(call.op, call.args, call.kwargs)
    return Item(
        step,
        storages,
        [each for each in step.results if program.facts.nodes[each].storage is each],
        frozenset(reads),
        frozenset([*writes, *[_EFFECTS] * has_effect]),
        step.facts.allocated_bytes + step.facts.cost.temporary_bytes,
        frozenset(step.operands[slot].storage for slot in step.overwrites),
        is_wall,
    )


def merged(
    group: KernelGroup, items: Sequence[Item], overwritten: Iterable[fx.Node], extra_bytes: int
) -> Item:
    inner = {each for item in items for each in item.made}
    storages = frozenset().union(*(each.storages for each in items)) - inner
    reads, writes = (frozenset().union(*(getattr(x, name) for x in items)) for name in ("reads", "writes"))
    return Item(group, storages, group.results, reads, writes.union(overwritten), extra_bytes)


class Ancestry:
    """For items that are added in order: which of the earlier ones each must follow, as bits."""

    def __init__(self) -> None:
        self.of: list[int] = []
        self._writers, self._readers = dict[Hashable, int](), dict[Hashable, int]()

    def add(self, item: Item) -> None:
        found = 0
        for each in item.reads:
            found |= self._writers.get(each, 0)
        for each in item.writes:
            found |= self._writers.get(each, 0) | self._readers.get(each, 0)
        own = found | 1 << len(self.of)
        self._readers.update({each: self._readers.get(each, 0) | own for each in item.reads})
        self._writers.update(dict.fromkeys(item.writes, own))
        self.of.append(found)

    def followers(self, members: int) -> int | None:
        """The others up to the last member that must follow one. None if any must also precede one."""
        count = members.bit_length()
        found = sum(1 << at for at in range(count) if self.of[at] & members) & ~members
        return None if any(self.of[at] & found for at in range(count) if members >> at & 1) else found


class MemoryInUse:
    """The memory in use, as the items pass."""

    def __init__(self, program: Program, items: Sequence[Item]) -> None:
        self._program, self.live_bytes = program, 0
        self.readers = Counter(each for item in items for each in item.storages)
        self.readers.update(operand.storage for operand in program.outputs)

    def peak_bytes(self, items: Iterable[Item], readers: Counter[fx.Node] | None = None) -> int:
        """If these came next. `readers` has those that have gone since."""
        live, peak, gone = self.live_bytes, 0, readers or Counter()
        for item in items:
            gone.update(item.storages)
            dead = {each for each in (*item.storages, *item.made) if self.readers[each] == gone[each]}
            peak = max(peak, live + (0 if dead & item.spares else item.extra_bytes))
            live += sum(map(self._program.size, item.made)) - sum(map(self._program.size, dead))
        return peak

    def pass_over(self, item: Item) -> None:
        self.readers.subtract(item.storages)
        dead = (each for each in (*item.storages, *item.made) if not self.readers[each])
        self.live_bytes += sum(map(self._program.size, item.made)) - sum(map(self._program.size, dead))
