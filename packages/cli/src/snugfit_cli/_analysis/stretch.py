"""The timeline of a whole model, from that of its shortened form."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.memory import Memory, Task, Timeline, Use
from snugfit.internal.planning import Trace
from snugfit.plugin import GraphFacts
from snugfit_cli._workloads.workload import Workload


class Pass(NamedTuple):
    """The positions of one layer's forward or backward pass in a graph."""

    start: int
    stop: int
    layers: int
    is_backward: bool


def eager_facts(trace: Trace) -> GraphFacts:
    return trace.facts.step.eager if trace.facts.step else trace.facts


def passes_of(workload: Workload, facts: GraphFacts) -> list[Pass]:
    places = defaultdict(list)
    for at, node in enumerate(facts.nodes):
        info = NodeInfo(node)
        if node.op == "call_function" and (layer := workload.layer_of(info.module or "")):
            places[layer, info.backward].append(at)
    found = (Pass(at[0], at[-1] + 1, workload.repeats[key[0]], key[1]) for key, at in places.items())
    return sorted(found)


def live_before(facts: GraphFacts) -> list[int]:
    pairs = zip(facts.nodes.values(), facts.timeline, strict=True)
    return [peak - known.allocated_bytes - known.cost.temporary_bytes for known, peak in pairs]


def whole_timeline(workload: Workload, trace: Trace) -> Timeline:
    """Each pass that stands for several runs as its first and its last, which the others lie between."""
    if not workload.skipped_layers:
        return trace.timeline()
    facts = eager_facts(trace)
    short, live = Timeline.of_graph(facts), live_before(facts)
    gradients = short.totals(Use.GRADIENTS)
    rows: list[tuple[int, int, int]] = []
    tasks, more, more_gradients, done = list[Task](), 0, 0, 0
    for start, stop, count, _ in [*passes_of(workload, facts), Pass(len(live), len(live), 1, False)]:
        rows += [(at, more, more_gradients) for at in range(done, stop)]
        tasks += short.tasks[done:stop]
        done = stop
        if count > 1:
            more += (count - 1) * (live[stop] - live[start])
            more_gradients += (count - 1) * (gradients[stop - 1] - gradients[start - 1])
            rows += [(at, more, more_gradients) for at in range(start, stop)]
            tasks += [each._replace(seconds=each.seconds * (count - 1)) for each in short.tasks[start:stop]]
    held = {
        (Memory.DEVICE, Use.GRADIENTS): [gradients[at] + extra for at, _, extra in rows],
        (Memory.DEVICE, Use.ACTIVATIONS): [facts.timeline[at] + x - gradients[at] - y for at, x, y in rows],
    }
    return replace(short, tasks=tasks, held=held).beside({Use.ACTIVATIONS: trace.capture.constant_bytes})
