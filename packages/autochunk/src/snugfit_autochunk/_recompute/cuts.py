"""Where to cut a joint graph into segments: at the narrow places of its forward pass."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

from snugfit.internal.graphs import NodeInfo
from snugfit_autochunk._recompute.chain import LONGEST_REVISIT
from snugfit_autochunk._recompute.segments import Segment, segments_of, storages_of
from snugfit_autochunk._search.program import CHEAP_FLOPS_PER_ELEMENT, Operation, Program

# A cut is dropped if narrower ones lie on both sides, within so many operations of each other. The widths
# suit a feed-forward block, an attention block and a stage of a small network.
_REACHES = (8, 24, 72)
# For a chain that is still too long to revisit. With its collectives, a layer on a mesh is about this long.
_WIDEST_REACH = 216
_NARROWER = 0.85
_MOST_SEGMENTS, _MOST_UNCUT = 140, 200
_LARGE = 0.25


def segmentations(program: Program) -> Iterator[list[Segment]]:
    """From coarse to fine, as the narrowest cuts are not always enough."""
    forward = [step for step in program.operations if not NodeInfo(step.node).backward]
    widths, seen = _widths(program, forward), list[list[int]]()
    candidates = _between_products(program, forward, widths)
    coarse, *finer = (_narrowest(candidates, widths, reach) for reach in reversed(_REACHES))
    coarsest = _narrowest(coarse, widths, _WIDEST_REACH) if len(coarse) >= LONGEST_REVISIT else coarse
    for cuts in (coarsest, coarse, *(each for each in finer if len(each) < _MOST_SEGMENTS)):
        if cuts not in seen:
            seen.append(cuts)
            starts = [NodeInfo(forward[cut].node).origin for cut in cuts]
            yield segments_of(program, starts)
    # A call that takes derivatives reads its first tensors last, so that no cut is narrow.
    if program.takes_gradients and starts and len(forward) <= _MOST_UNCUT:
        yield segments_of(program, [])
    # A skip connection, as in a U-Net, is alive across much of the chain, and may be worth making again.
    if len(starts) < 2 * LONGEST_REVISIT:
        handed_on = segments_of(program, starts, max((widths[cut] for cut in seen[-1]), default=0) * _LARGE)
        crossings = Counter(storage for segment in handed_on for storage in segment.inputs)
        if any(count >= max(2, len(starts) / 3) for count in crossings.values()):
            yield handed_on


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
    origins = [NodeInfo(step.node).origin for step in forward]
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
    return step.facts.cost.flops > CHEAP_FLOPS_PER_ELEMENT * max(sizes, default=0)


def _narrowest(cuts: Sequence[int], widths: Sequence[int], reach: int) -> list[int]:
    return [cut for cut in cuts if not _is_dominated(cut, widths, reach)]


def _is_dominated(cut: int, widths: Sequence[int], reach: int) -> bool:
    limit = widths[cut] * _NARROWER
    before = next((at for at in range(cut, max(cut - reach, -1), -1) if widths[at] < limit), None)
    return before is not None and any(width < limit for width in widths[cut : before + reach + 1])
