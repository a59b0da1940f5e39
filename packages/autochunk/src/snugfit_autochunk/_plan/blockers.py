"""Finds the operator that keeps loops from a large tensor, for a refusal to name."""

from collections.abc import Iterator

from torch import fx

from snugfit.internal.effects import is_random
from snugfit.internal.graphs import give_gradient, give_results, place_of
from snugfit.internal.plugins import manager
from snugfit_autochunk._search.program import Operation, Program

# An operator is worth naming if its workspace and one of its tensors take this share of the peak.
_LARGE = 1 / 4


def blocker_of(program: Program, peak_bytes: int) -> str:
    """A line that names it, or nothing."""
    results = {each.storage for each in program.outputs}  # They are whole in any plan.
    found = [
        (program.size(storage) + program.facts.nodes[node].cost.temporary_bytes, node, cause)
        for step in program.operations
        for node, storage, cause in _obstacles(program, step)
        if storage not in results
    ]
    size, node, cause = max(found, key=lambda each: each[0], default=(0, None, ""))
    if node is None or size < _LARGE * peak_bytes:
        return ""
    name = (
        getattr(node.target, "__name__", node.name) if program.facts.nodes[node].call is None else node.target
    )
    return f"\nNo loop can cross {name}, {place_of(node)}: {cause}."


def _obstacles(program: Program, step: Operation) -> Iterator[tuple[fx.Node, fx.Node, str]]:
    """Each node that no loop crosses, with a storage that it needs whole, and why."""
    if step.node.target in (give_results, give_gradient):
        return
    if cause := _cause(program, step.node):
        yield from ((step.node, each, cause) for each in (*step.results, *(o.storage for o in step.operands)))
    for operand in step.operands:
        causes = ((view, _cause(program, view)) for view in operand.levels[:-1])
        yield from ((view, operand.storage, cause) for view, cause in causes if cause)


def _cause(program: Program, node: fx.Node) -> str | None:
    known = program.facts.nodes[node]
    if (call := known.call) is None:
        return "it runs under autograd, as a whole"
    if known.writes:
        return "it writes in place"
    if is_random(call.op, call.args, call.kwargs):
        return "it draws random numbers"
    if (axes := manager().hook.snugfit_axis_rules(call=call)) is None:
        return "it has no axis rule, which a plugin can give it"
    return None if axes else "it needs all of its input at once"
