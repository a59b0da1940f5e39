"""Orders that need less memory than the model's own: work is put off until its result is needed, and a
cheap tensor, such as a mask or a normalised input, is made again rather than kept."""

from __future__ import annotations

import math
from collections import defaultdict

from torch import fx

from snugfit.internal.ranks import is_ordered
from snugfit_autochunk._search.program import Operation, Program, is_product

# A tensor that is this many times smaller than another does not count beside it.
_SMALL = 8
_MOST_REMATERIALISED, _MOST_DEFERRED = 32, 100


def orders_of(program: Program) -> list[list[Operation]]:
    """The model's own order, then lazy ones that take a product's operands left to right and right to left.

    Only the operand that comes last can be made inside the product's loop; the other is needed whole.
    """
    lazy, orders = _Laziness(program), [program.operations]
    for backwards in (False, True):
        order = _without_unread(_Ordering(lazy, backwards).run(), lazy)
        if order not in orders:
            orders.append(order)
    return orders


def _without_unread(order: list[Operation], lazy: _Laziness) -> list[Operation]:
    """Drops a step whose result is made again before anything reads it."""
    unread: set[Operation] = set()
    kept = []
    for step in reversed(order):
        if step not in unread:
            kept.append(step)
            unread.add(step)
            unread.difference_update(lazy.maker.get(operand.storage) for operand in step.operands)
    return kept[::-1]


class _Laziness:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.maker = {node: step for step in program.operations for node in step.results}
        self._readers: dict[fx.Node, set[Operation]] = defaultdict(set)
        self._last_read: dict[fx.Node, int] = {}
        for at, step in enumerate(program.operations):
            for operand in step.operands:
                self._readers[operand.storage].add(step)
                self._last_read[operand.storage] = at
        self._results = {operand.storage for operand in program.outputs}
        self._last_read.update(dict.fromkeys(self._results, len(program.operations)))
        self._inputs_change = any(storage.op == "placeholder" for storage in program.written)
        self._largest = max((step.facts.allocated_bytes for step in program.operations), default=0)
        self._cones: dict[Operation, tuple[frozenset[Operation], float]] = {}
        self.rematerialised: set[Operation] = set()
        self.weight: dict[Operation, tuple[int, int]] = {}
        """For each operation that can wait: the bytes and the operations that wait with it."""
        for step in program.operations:
            if self._is_movable(step):
                self._classify(step)

    def _is_movable(self, step: Operation) -> bool:
        if step.is_barrier or step.has_effect or step.results != (step.node,) or step.node in self._results:
            return False
        if any(is_ordered(each.node.target) for each in self._readers[step.node]):
            return False  # It may have been packed early.
        storages = [step.node, *(operand.storage for operand in step.operands)]
        changing = any(
            s in self.program.written or (self._inputs_change and s.op == "placeholder") for s in storages
        )
        return not changing

    def _classify(self, step: Operation) -> None:
        size, readers = step.facts.allocated_bytes, self._readers[step.node]
        if (cone := self._cone(step)) is not None:
            self._cones[step] = cone
        # Putting off a step that shrinks its input keeps that input alive, unless it can wait too.
        shrinks = any(self.program.size(each.storage) >= 2 * size for each in step.operands)
        worth_it = cone is not None and size * _SMALL * _SMALL >= self._largest
        if len(readers) > 1 and worth_it and cone and cone[1] >= self._last_read[step.node]:
            self.rematerialised.add(step)
        elif len(readers) > 1 or (shrinks and not (cone and cone[1] == math.inf)):
            return
        makers = {self.maker.get(each.storage) for each in step.operands}
        waiting = [self.weight[maker] for maker in makers if maker in self.weight]
        count = 1 + sum(each[1] for each in waiting)
        if count <= _MOST_DEFERRED or step in self.rematerialised:
            self.weight[step] = size + sum(each[0] for each in waiting), count

    def _cone(self, step: Operation) -> tuple[frozenset[Operation], float] | None:
        """The operations that making it again takes, and until when their large inputs live anyway."""
        size = step.facts.allocated_bytes
        large = [each.storage for each in step.operands if self._counts_beside(each.storage, step)]
        if is_product(step):
            # A product is made twice only if it dwarfs its inputs, as logits do.
            inputs = (
                self.program.value(each.node).nbytes for each in step.operands if each.storage in self.maker
            )
            if large or sum(inputs) * _SMALL > size or size * 2 < self._largest:
                return None
        cone, until = frozenset([step]), math.inf
        for storage in set(large):
            maker = self.maker[storage]
            if maker in self.weight and maker in self._cones:
                cone, until = cone | self._cones[maker][0], min(until, self._cones[maker][1])
            else:
                until = min(until, self._last_read[storage])
        return (cone, until) if len(cone) <= _MOST_REMATERIALISED else None

    def mixes(self, step: Operation) -> bool:
        """Whether it is a product of activations, so that a loop over one operand needs another whole."""
        activations = {each.storage for each in step.operands if each.storage in self.maker}
        size = getattr(step.facts.value, "numel", 0)
        return len(activations) > 1 and step.facts.cost.flops > 2 * size > 0

    def is_rematerialised_with(self, step: Operation, reader: Operation) -> bool:
        return step in self._cones and self._counts_beside(step.node, reader)

    def _counts_beside(self, storage: fx.Node, reader: Operation) -> bool:
        """A mask does, though its elements are an eighth the size."""
        size, elements = self.program.size(storage), getattr(reader.facts.value, "numel", 0)
        return size * _SMALL > reader.facts.allocated_bytes or size >= elements > 0


class _Ordering:
    def __init__(self, lazy: _Laziness, backwards: bool) -> None:
        self._lazy, self._backwards = lazy, backwards
        self._order: list[Operation] = []
        self._made: set[Operation] = set()
        self._fresh: set[Operation] = set()
        """The operations to be rematerialised whose latest result may still be used."""

    def run(self) -> list[Operation]:
        for step in self._lazy.program.operations:
            if step not in self._lazy.weight:
                self._place(step)
                self._fresh.clear()
        return self._order

    def _place(self, step: Operation) -> None:
        lazy, again, mixes = self._lazy, step in self._made, self._lazy.mixes(step)
        makers = [lazy.maker.get(operand.storage) for operand in step.operands]
        waiting = [maker for maker in dict.fromkeys(makers) if maker is not None and maker in lazy.weight]
        if not mixes:
            waiting.sort(key=lambda maker: -lazy.weight[maker][0])
        for maker in reversed(waiting) if mixes and self._backwards else waiting:
            if maker in lazy.rematerialised:
                needed = maker not in self._fresh
            else:
                needed = maker not in self._made or (again and lazy.is_rematerialised_with(maker, step))
            if needed:
                self._place(maker)
            if mixes:
                self._fresh.clear()
        self._order.append(step)
        self._made.add(step)
        self._fresh.add(step)
