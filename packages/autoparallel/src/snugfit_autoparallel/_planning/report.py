"""A plan as a table, by module."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.text import format_seconds, format_size, table
from snugfit_autoparallel._planning.search import Found, ShardingProblem
from snugfit_autoparallel._strategies.axes import is_batch_norm_in_training
from snugfit_autoparallel._strategies.flow import operands

_MODULES_SHOWN = 40


@dataclass
class _Row:
    placements: list[str] = field(default_factory=list)
    compute: float = 0.0
    communication: float = 0.0
    batch_norm: float = 0.0
    parameter_bytes: int = 0
    activation_bytes: int = 0

    def cells(self, name: str) -> tuple[str, ...]:
        seconds = map(format_seconds, (self.compute, self.communication, self.batch_norm))
        sizes = map(format_size, (self.parameter_bytes, self.activation_bytes))
        return name, " ".join(dict.fromkeys(self.placements)), *seconds, *sizes


def report(problem: ShardingProblem, found: Found, without_rule: Collection[str]) -> str:
    paths = {NodeInfo(node).module for node in problem.flow.nodes}
    depths = range(1, max(path.count(".") for path in paths) + 2)
    depth = max((n for n in depths if len({_cut(path, n) for path in paths}) <= _MODULES_SHOWN), default=1)
    header = (
        "module",
        "parameters at",
        "compute",
        "communication",
        "batch norm's",
        "parameters",
        "activations",
    )
    rows = [row.cells(name or "the top level") for name, row in _rows(problem, found, depth).items()]
    total = _rows(problem, found, 0)[""]
    total.placements.clear()
    budget = "no budget" if problem.budget_bytes is None else f"budget {format_size(problem.budget_bytes)}"
    traffic = found.local.collectives()
    moved = sum(size for _, _, size in traffic.elements())
    kind = problem.flow.priced.device.type
    cells = [header, *rows, total.cells("total")]
    if not total.batch_norm:
        cells = [(*row[:4], *row[5:]) for row in cells]
    lines = [
        f"Sharding on {' × '.join(map(str, problem.mesh.shape))} of {kind}, {budget}",
        *table(cells, "<<".ljust(len(cells[0]), ">")),
        f"Peak on a device: {format_size(found.peak_bytes)}, of which {format_size(found.state_bytes)} are "
        "parameters, optimizer state, buffers, inputs and results.",
        f"{traffic.total()} collectives move {format_size(moved)}.",
        f"Modelled time: {format_seconds(found.seconds)}, within {found.gap:.1%} of the solver's bound.",
    ]
    if fitted := found.local.fitted:
        lines += [f"Each rank is fitted, from {format_size(found.local.trace.peak_bytes)}.", *fitted.notes]
    lines.append(backend_note(kind))
    lines += [f"{name} has no axis rule, so it is replicated." for name in sorted(without_rule)]
    return "\n".join(lines)


def backend_note(device_type: str) -> str:
    if device_type == "cpu":
        return "The peak includes the buffers in which gloo stages its collectives."
    return "NCCL keeps its own buffers outside torch's allocator, and so outside the peak."


def _cut(path: str, depth: int) -> str:
    return ".".join(path.split(".")[:depth])


def _rows(problem: ShardingProblem, found: Found, depth: int) -> dict[str, _Row]:
    flow, rows, seen = problem.flow, defaultdict[str, _Row](_Row), set()
    for node, moves in found.program.moves.items():
        if node.op == "placeholder":
            continue
        row = rows[_cut(NodeInfo(node).module, depth)]
        for source, move in zip(operands(node), moves, strict=True):
            if (source, move) not in seen:
                row.communication += sum(route.seconds for route in move if route is not None)
            if source in flow.parameters and source not in seen:
                row.placements.append(str(found.program.chosen[source].output))
                row.parameter_bytes += found.program.chosen[source].output_bytes
            seen |= {source, (source, move)}
        if (call := flow.facts.nodes[node].call) is not None:
            strategy, is_norm = found.program.chosen[node], is_batch_norm_in_training(call)
            row.compute += strategy.forward_seconds + strategy.backward_seconds
            row.batch_norm += strategy.communication_seconds * is_norm
            row.communication += strategy.communication_seconds * (not is_norm)
            row.activation_bytes += strategy.output_bytes * (flow.facts.nodes[node].storage is node)
    return rows
