"""Cuts a joint graph into a chain of segments, each a stretch of the forward pass with its derivative."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from torch import fx

from snugfit._graph.effects import is_foreign
from snugfit._graph.steps import give_results
from snugfit_autochunk._search.program import Operation, Program

# A cut is dropped if narrower ones lie on both sides, within so many operations of each other. The widths
# suit a feed-forward block, an attention block and a stage of a small network.
_REACHES = (8, 24, 72)
_NARROWER = 0.85
_MOST_SEGMENTS = 140
_FLOPS_PER_ELEMENT = 16


@dataclass(eq=False)
class Segment:
    """All the sets are of storages."""

    forward: list[Operation] = field(default_factory=list)
    backward: list[Operation] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    """Made by the segment before, and read by no later one. A revisit makes them again."""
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


def is_repeatable(step: Operation) -> bool:
    """A random operator is: it is run again with the same state of its generator."""
    if (call := step.facts.call) is None:
        return bool(step.node.meta.get("repeatable"))
    return not (step.is_barrier or is_foreign(call.op) or not call.op._schema.returns)


def segmentations(program: Program) -> Iterator[list[Segment]]:
    """From coarse to fine, as the narrowest cuts are not always enough."""
    forward = [step for step in program.operations if not step.node.meta["backward"]]
    widths, seen = _widths(program, forward), list[list[int]]()
    candidates = _between_products(program, forward, widths)
    for reach in reversed(_REACHES):
        cuts = [cut for cut in candidates if not _is_dominated(cut, widths, reach)]
        if cuts not in seen and (not seen or len(cuts) < _MOST_SEGMENTS):
            seen.append(cuts)
            yield _segments(program, [forward[cut].node.meta["origin"] for cut in cuts])


def _widths(program: Program, forward: Sequence[Operation]) -> list[int]:
    """The bytes that cross each cut of the forward pass, were it run alone."""
    last = {operand.storage: at for at, step in enumerate(forward) for operand in step.operands}
    changes = [0] * (len(forward) + 1)
    for at, step in enumerate(forward):
        for storage in storages_of(program, step):
            changes[at + 1] += program.size(storage)
            changes[max(last.get(storage, at), at) + 1] -= program.size(storage)
    return list(accumulate(changes))


def _between_products(program: Program, forward: Sequence[Operation], widths: Sequence[int]) -> list[int]:
    """The first narrowest cut after each product, so that what a segment starts with is cheap to redo."""
    products = [at for at, step in enumerate(forward) if _is_product(program, step)]
    # With no products to go by, any few operations are a segment.
    marks = sorted({*products, *_filling(products, len(forward))})
    origins = [step.node.meta["origin"] for step in forward]
    cuts = []
    for before, after in pairwise(marks):
        allowed = [cut for cut in range(before + 1, after + 1) if origins[cut] != origins[cut - 1]]
        cuts += [min(allowed, key=widths.__getitem__)] if allowed else []
    return cuts


def _filling(products: Sequence[int], count: int) -> Iterator[int]:
    for before, after in pairwise([0, *products, count - 1]):
        yield from range(before, after, _REACHES[0]) if after - before > _REACHES[1] else ()


def _is_product(program: Program, step: Operation) -> bool:
    sizes = [
        getattr(program.value(node), "numel", 0) for node in (*step.results, *(o.node for o in step.operands))
    ]
    return step.facts.cost.flops > _FLOPS_PER_ELEMENT * max(sizes, default=0)


def _is_dominated(cut: int, widths: Sequence[int], reach: int) -> bool:
    limit = widths[cut] * _NARROWER
    before = next((at for at in range(cut, max(cut - reach, -1), -1) if widths[at] < limit), None)
    return before is not None and any(width < limit for width in widths[cut : before + reach + 1])


def _segments(program: Program, starts: Sequence[int]) -> list[Segment]:
    segments = [Segment() for _ in range(len(starts) + 1)]
    for step in program.operations:
        at = (
            len(starts)
            if step.node.target is give_results
            else bisect_right(starts, step.node.meta["origin"])
        )
        (segments[at].backward if step.node.meta["backward"] else segments[at].forward).append(step)
    for segment in segments:
        segment.backward = sunk(
            segment.backward, {step for step in segment.backward if step.node.meta["late"]}
        )
    readers: dict[fx.Node, set[int]] = defaultdict(set)
    for at, segment in enumerate(segments):
        for operand in (operand for step in segment.operations for operand in step.operands):
            readers[operand.storage].add(at)
    staying = {operand.storage for operand in program.outputs}
    held = {
        operand.storage
        for step in program.operations
        if not is_repeatable(step) and any(result.meta.get("holds_operands") for result in step.results)
        for operand in step.operands
    }
    # How the bytes that do not depend on any choice change, going forward and then coming back.
    ahead, back = [0] * len(segments), [0] * len(segments)
    for at, segment in enumerate(segments):
        for step, storage in (
            (step, each) for step in segment.forward for each in storages_of(program, step)
        ):
            later = {each for each in readers[storage] if each > at}
            is_pinned = (
                storage in staying or storage in held or (not is_repeatable(step) and bool(readers[storage]))
            )
            if later == {at + 1} and not is_pinned:
                segment.outputs.append(storage)
                segments[at + 1].inputs.append(storage)
            elif later or is_pinned:
                segment.lasting.append(storage)
                segment.pinned.update([storage] * is_pinned)
                ahead[at] += program.size(storage)
                back[at if is_pinned else min(later)] -= program.size(storage) * (storage not in staying)
        for storage in (each for step in segment.backward for each in storages_of(program, step)):
            last = min(readers[storage], default=at)
            if last < at or storage in staying:
                segment.gradients_out.append(storage)
                back[at] += program.size(storage)
            if last < at and storage not in staying:
                segments[last].gradients_in.append(storage)
    alive = 0
    for segment, size in zip(segments, ahead, strict=True):
        segment.beside_first, alive = alive, alive + size
    for segment, size in zip(reversed(segments), reversed(back), strict=True):
        alive -= sum(map(program.size, segment.gradients_in))
        segment.beside_backward, alive = alive, alive + size
    return segments


def sunk(steps: Sequence[Operation], late: set[Operation]) -> list[Operation]:
    """With `late` at the end, and whatever reads them. Such a step reads a sum that a loop would still be
    adding to, so the loop could not reach past it."""
    made: set[fx.Node] = set()
    first, last = [], []
    for step in steps:
        if step in late or any(operand.storage in made for operand in step.operands):
            last.append(step)
            made.update(step.results)
        else:
            first.append(step)
    return [*first, *last]


def signature(program: Program, segment: Segment) -> Hashable:
    """Equal for segments that offer the same choices, as the layers of a model do."""
    numbers: dict[fx.Node, int] = {}
    for step in segment.operations:
        for storage in (*(operand.storage for operand in step.operands), *step.results):
            numbers.setdefault(storage, len(numbers))
    groups = (segment.inputs, segment.outputs, segment.lasting, segment.pinned)
    roles = [set(group) for group in (*groups, segment.gradients_in, segment.gradients_out)]
    traits = [(program.size(s), program.is_owned(s), *(s in role for role in roles)) for s in numbers]
    steps = [(step.kind, *(numbers[each.storage] for each in step.operands)) for step in segment.operations]
    return len(segment.forward), tuple(steps), tuple(traits)
