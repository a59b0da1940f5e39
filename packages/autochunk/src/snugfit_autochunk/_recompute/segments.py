"""A joint graph as a chain of segments, each a stretch of the forward pass with its derivative."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import fx

from snugfit.internal.effects import is_foreign
from snugfit.internal.graphs import NodeInfo, give_results
from snugfit_autochunk._graphs import PlanInfo
from snugfit_autochunk._search.program import Operation, Program

_SMALL = 64
_INTEGERS = {torch.int8, torch.int16, torch.int32, torch.int64}


@dataclass(eq=False)
class Segment:
    """All the sets are of storages."""

    forward: list[Operation] = field(default_factory=list)
    backward: list[Operation] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    """What the segment before hands on. A revisit makes them again."""
    outputs: list[fx.Node] = field(default_factory=list)
    lasting: list[fx.Node] = field(default_factory=list)
    """Its other results that outlive it. They are kept from the first pass, whatever is chosen."""
    pinned: set[fx.Node] = field(default_factory=set)
    """Those of `lasting` that are still there for its own backward pass."""
    gradients_in: list[fx.Node] = field(default_factory=list)
    """What its backward pass is the last to read, of what later segments' backward passes made."""
    gradients_out: list[fx.Node] = field(default_factory=list)
    beside_first: int = 0
    beside_backward: int = 0
    """Bytes, with `gradients_in` left out."""

    @property
    def operations(self) -> list[Operation]:
        return [*self.forward, *self.backward]


def storages_of(program: Program, step: Operation) -> list[fx.Node]:
    return [node for node in step.results if program.facts.nodes[node].storage is node]


def mark_decisions(program: Program) -> None:
    """Marks the operations that make integers of computed floats, as `argmax` and `topk` do.

    Made again from inputs that were rounded otherwise, an index could change, and send a token to another
    expert than the forward pass did.
    """
    rounded: set[fx.Node] = set()
    for step in program.operations:
        kinds = {getattr(program.value(result), "dtype", torch.bool) for result in step.results}
        if any(operand.storage in rounded for operand in step.operands):
            PlanInfo(step.node).decides = any(kind in _INTEGERS for kind in kinds)
            rounded.update(() if PlanInfo(step.node).decides and kinds <= _INTEGERS else step.results)
        elif any(
            o.storage.op == "placeholder" and program.value(o.node).dtype.is_floating_point
            for o in step.operands
        ):
            rounded.update(step.results)


def is_repeatable(step: Operation) -> bool:
    """A random operator is: it is run again with the same state of its generator."""
    if PlanInfo(step.node).decides and step.facts.call is not None:
        return False
    if (call := step.facts.call) is None:
        return bool(NodeInfo(step.node).repeatable)
    is_unknown = is_foreign(call.op) and not NodeInfo(step.node).repeatable
    return not (step.is_barrier or is_unknown or not call.op._schema.returns)


def segments_of(program: Program, starts: Sequence[int], least_handed_on: float = math.inf) -> list[Segment]:
    """`starts` are the origins that segments begin at. A tensor that skips segments is kept from the first
    pass, unless it has `least_handed_on` bytes: then each segment hands it on, and a revisit can drop it."""
    segments = [Segment() for _ in range(len(starts) + 1)]
    for step in program.operations:
        info = NodeInfo(step.node)
        at = len(starts) if step.node.target is give_results else bisect_right(starts, info.origin)
        (segments[at].backward if info.backward else segments[at].forward).append(step)
    for segment in segments:
        segment.backward = sunk(segment.backward, _tail(program, segment.backward))
    _Crossings(program, segments, least_handed_on).note()
    return segments


def _tail(program: Program, steps: Sequence[Operation]) -> set[Operation]:
    """Those that are late, and small ones that lead to nothing else, as a sum of a vector's gradients."""
    largest = max((step.facts.allocated_bytes for step in steps), default=0)
    tail, read_early = set[Operation](), set[fx.Node]()
    for step in reversed(steps):
        storages = [*step.results, *(operand.storage for operand in step.operands)]
        sizes = (getattr(program.value(each), "nbytes", 0) for each in storages)
        is_small = not (step.has_effect or step.is_barrier) and all(
            size * _SMALL <= largest for size in sizes
        )
        if NodeInfo(step.node).late or (
            is_small and read_early.isdisjoint(step.results) and program.written.isdisjoint(storages)
        ):
            tail.add(step)
        else:
            read_early.update(operand.storage for operand in step.operands)
    return tail


class _Crossings:
    """Finds what passes between segments, and the bytes that are alive whatever is chosen."""

    def __init__(self, program: Program, segments: Sequence[Segment], least_handed_on: float) -> None:
        self._program, self._segments, self._least_handed_on = program, segments, least_handed_on
        self._readers: dict[fx.Node, set[int]] = defaultdict(set)
        for at, segment in enumerate(segments):
            for operand in (operand for step in segment.operations for operand in step.operands):
                self._readers[operand.storage].add(at)
        self._staying = {operand.storage for operand in program.outputs}
        self._on_tapes = {
            operand.storage
            for step in program.operations
            if not is_repeatable(step) and any(NodeInfo(result).holds_operands for result in step.results)
            for operand in step.operands
        }
        self._ahead, self._back = [0] * len(segments), [0] * len(segments)
        """How those bytes change with each segment's first pass, and with its backward pass."""

    def note(self) -> None:
        for at, segment in enumerate(self._segments):
            for step in segment.operations:
                for storage in storages_of(self._program, step):
                    if NodeInfo(step.node).backward:
                        self._gradient(at, storage)
                    else:
                        self._activation(at, storage, is_repeatable(step))
        alive = 0
        for segment, size in zip(self._segments, self._ahead, strict=True):
            segment.beside_first, alive = alive, alive + size
        for segment, size in zip(reversed(self._segments), reversed(self._back), strict=True):
            alive -= sum(map(self._program.size, segment.gradients_in))
            segment.beside_backward, alive = alive, alive + size

    def _activation(self, at: int, storage: fx.Node, repeatable: bool) -> None:
        size, readers, stays = self._program.size(storage), self._readers[storage], storage in self._staying
        later = {each for each in readers if each > at}
        is_pinned = stays or storage in self._on_tapes or (not repeatable and bool(readers))
        if later and not is_pinned and (later == {at + 1} or size >= self._least_handed_on):
            for before, after in pairwise(self._segments[at : max(later) + 1]):
                before.outputs.append(storage)
                after.inputs.append(storage)
        elif later or is_pinned:
            self._segments[at].lasting.append(storage)
            self._segments[at].pinned.update([storage] * is_pinned)
            self._ahead[at] += size
            self._back[at if is_pinned else min(later)] -= size * (not stays)

    def _gradient(self, at: int, storage: fx.Node) -> None:
        last, stays = min(self._readers[storage], default=at), storage in self._staying
        if last < at or stays:
            self._segments[at].gradients_out.append(storage)
            self._back[at] += self._program.size(storage)
        if last < at and not stays:
            self._segments[last].gradients_in.append(storage)


def sunk(steps: Sequence[Operation], late: set[Operation]) -> list[Operation]:
    """With `late` at the end, and whatever reads them. Such a step reads a sum that a loop would still be
    adding to, so the loop could not reach past it."""
    made: set[fx.Node] = set()
    first, last = list[Operation](), list[Operation]()
    for step in steps:
        # Effects, such as advancing the RNG, keep their order.
        follows = step.has_effect and any(each.has_effect and each not in late for each in last)
        if step in late or follows or any(operand.storage in made for operand in step.operands):
            last.append(step)
            made.update(step.results)
        else:
            first.append(step)
    return [*first, *last]


def storages_in(segment: Segment) -> list[fx.Node]:
    """In the same order for segments with the same signature."""
    used = ((*(operand.storage for operand in step.operands), *step.results) for step in segment.operations)
    return list(dict.fromkeys([*(storage for each in used for storage in each), *segment.inputs]))


def signature(program: Program, segment: Segment) -> Hashable:
    """Equal for segments that offer the same choices, as the layers of a model do."""
    numbers = {storage: at for at, storage in enumerate(storages_in(segment))}
    groups = (segment.inputs, segment.outputs, segment.lasting, segment.pinned)
    roles = [set(group) for group in (*groups, segment.gradients_in, segment.gradients_out)]
    traits = [
        (program.size(s), program.is_owned(s), program.can_move(s), *(s in role for role in roles))
        for s in numbers
    ]
    steps = [(step.kind, *(numbers[each.storage] for each in step.operands)) for step in segment.operations]
    return len(segment.forward), tuple(steps), tuple(traits)
