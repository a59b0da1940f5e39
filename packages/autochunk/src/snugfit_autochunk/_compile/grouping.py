"""Decides which of a graph's operations go to Inductor together."""

from collections.abc import Collection, Iterator

import torch
from torch import fx

from snugfit.internal.backends import ATTENTION
from snugfit.internal.effects import is_foreign, is_random
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.sizes import LEARNING, sizes_in
from snugfit.plugin import TensorMetadata
from snugfit_autochunk._search.program import Operand, Operation, Program, is_product
from snugfit_autochunk._search.schedule import Schedule

aten = torch.ops.aten

# An input that holds less than this share of the peak may outlive its last use inside a piece.
_NEGLIGIBLE = 50


def stays_outside(program: Program, view: fx.Node) -> bool:
    """A slice of a loop's input moves with the loop, so a piece is given the slice."""
    moves = any(isinstance(program.value(each), int) for each in view.all_input_nodes)
    return (
        moves and view.target is aten.slice.Tensor and program.facts.nodes[view].storage.op == "placeholder"
    )


def entry_of(program: Program, operand: Operand) -> fx.Node:
    """What a piece takes in order to read an operand that was made outside it."""
    return next((level for level in operand.levels if stays_outside(program, level)), operand.levels[-1])


def groups_of(program: Program, varying: Collection[fx.Node]) -> Iterator[list[Operation]]:
    """Runs of operations, in order. One that cannot be compiled, as with a `varying` integer, is alone."""
    for group in _runs(program, varying):
        yield from _cut_between_weights(group)


def _cut_between_weights(group: list[Operation]) -> Iterator[list[Operation]]:
    """Only one operator's offloaded weights are sure to fit on the device together.

    Nothing fuses with a product, so the cut is beside one where it can be.
    """
    start, last, held = 0, 0, set[fx.Node]()
    for at, step in enumerate(group):
        if not (read := _offloaded(step)):
            continue
        if not (read <= held or held <= read):
            cut = max((n + 1 for n in range(last, at) if is_product(group[n])), default=at)
            cut = at if is_product(step) else cut
            yield group[start:cut]
            start, held = cut, set()
        last, held = at, held | read
    yield group[start:]


def _offloaded(step: Operation) -> set[fx.Node]:
    return {each.storage for each in step.operands if NodeInfo(each.storage).is_fetched}


def _runs(program: Program, varying: Collection[fx.Node]) -> Iterator[list[Operation]]:
    schedule = Schedule(program, program.operations)
    large = max(schedule.peaks, default=0) / _NEGLIGIBLE
    group: list[Operation] = []
    holds_dead_input = False
    # Inductor computes in float32 and rounds only what it stores. So a piece ends before what a cast has
    # rounded changes its dtype again, or `x.half().float()` would be `x`.
    rounded: set[fx.Node] = set()
    for at, step in enumerate(schedule.steps):
        if not can_compile(program, step, varying):
            yield from ([group] if group else [])
            yield [step]
            group, holds_dead_input = [], False
            continue
        if (
            group
            and _converts(program, step)
            and rounded.intersection(each.storage for each in step.operands)
        ):
            yield group
            group, holds_dead_input = [], False
        rounded = rounded if group else set()
        if _rounds(program, step) or (
            not is_product(step) and rounded.intersection(each.storage for each in step.operands)
        ):
            rounded.update(step.results)
        group.append(step)
        first, written = at + 1 - len(group), step.facts.writes
        dead = (v for v in schedule.reads[at] if schedule.dies[v] == at and schedule.nodes[v] not in written)
        holds_dead_input |= any(schedule.born[v] < first and schedule.sizes[v] > large for v in dead)
        # The caller frees an input only when the piece returns. Nothing fuses across a product, so end there.
        if holds_dead_input and is_product(step):
            yield group
            group, holds_dead_input = [], False
    yield from ([group] if group else [])


def _converts(program: Program, step: Operation) -> bool:
    values = [program.value(node) for node in (*step.results, *(each.node for each in step.operands))]
    dtypes = {each.dtype for each in values if isinstance(each, TensorMetadata)}
    return len(dtypes - {torch.bool, torch.int64}) > 1 or step.node.target is aten._to_copy.default


def _rounds(program: Program, step: Operation) -> bool:
    if step.node.target is not aten._to_copy.default:
        return False
    before, after = program.value(step.operands[0].node).dtype, program.value(step.node).dtype
    widens = before.is_floating_point and after.itemsize > before.itemsize
    return bool(after.is_floating_point and before not in (after, torch.bool) and not widens)


def can_compile(program: Program, step: Operation, varying: Collection[fx.Node]) -> bool:
    call = step.facts.call
    if (
        call is None
        or is_foreign(call.op)
        or is_random(call.op, call.args, call.kwargs)
        or not call.op._schema.returns
        or call.op in LEARNING
    ):
        return False
    if call.op is ATTENTION and sizes_in(NodeInfo(step.node).tensor_meta):  # Inductor would fix its kernel.
        return False
    # Inputs of the graph may overlap in ways that Inductor is not told of, so it writes into none.
    if any(storage.op == "placeholder" for storage in step.facts.writes) or (
        step.is_barrier and not step.facts.writes
    ):
        return False
    # A piece has a weight only while it runs, so it gives no view of one, and reads none that is written.
    if (weights := _offloaded(step)) and (call.op.is_view or weights & program.written):
        return False
    if call.op is aten.empty_strided.default or any(
        each.levels[-1] is not each.storage for each in step.operands
    ):
        return False
    inside = [
        step.node,
        *(n for each in step.operands for n in each.levels[: each.levels.index(entry_of(program, each))]),
    ]
    if sizes_in([(node.args, node.kwargs) for node in inside]):  # A float, which Inductor would fix.
        return False
    return not any(each in varying for node in inside for each in node.all_input_nodes)
