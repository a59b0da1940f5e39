"""The hooks that the stages of planning ask of each other, with their types."""

from collections.abc import Iterator

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._call.capture import Capture
from snugfit._errors import BudgetError
from snugfit._graph.facts import GraphFacts
from snugfit._graph.fitted import FittedGraph, SymbolicGraph
from snugfit._memory.curves import Point
from snugfit._python.collector import without_collections
from snugfit._python.interrupts import interruptible
from snugfit._registry import ask, manager
from snugfit._torch_private import unobserved


@interruptible
def capture_of(call: Call) -> Capture:
    with unobserved():
        capture: Capture = ask("snugfit_capture", call=call)
    return capture


def analyse(graph: fx.Graph, device: torch.device) -> GraphFacts:
    facts: GraphFacts = ask("snugfit_analyse", graph=graph, device=device)
    return facts


def fit_graph(
    graph: fx.Graph,
    facts: GraphFacts,
    budget_bytes: int | None,
    fuse: bool,
    compile: bool = False,
    saves_nothing: bool = False,
    symbolic: SymbolicGraph | None = None,
    host_bytes: int = 0,
) -> FittedGraph:
    """Raises `BudgetError`."""
    options = {"fuse": fuse, "compile": compile, "saves_nothing": saves_nothing, "symbolic": symbolic}
    plugins, output = manager().hook.snugfit_fit_graph.get_hookimpls(), graph.output_node()
    if saves_nothing and any("saves_nothing" not in each.argnames for each in plugins):
        output.meta["saves_nothing"] = True
    try:
        with unobserved(), without_collections():
            fitted: FittedGraph = ask(
                "snugfit_fit_graph",
                graph=graph,
                device=facts.device,
                budget_bytes=budget_bytes,
                facts=facts,
                similar=None,
                host_bytes=host_bytes,
                **options,
            )
    except BudgetError as error:
        raise error.with_traceback(None) from None
    finally:
        output.meta.pop("saves_nothing", None)
    return fitted


def graph_curve(
    graph: fx.Graph, facts: GraphFacts, budget_bytes: int, fuse: bool, host_bytes: int = 0
) -> Iterator[Point[None]]:
    """It has no points where no plugin answers."""
    arguments = {"graph": graph, "device": facts.device, "budget_bytes": budget_bytes, "facts": facts}
    points = iter(manager().hook.snugfit_graph_curve(**arguments, fuse=fuse, host_bytes=host_bytes) or ())
    while True:
        with unobserved(), without_collections():
            point = next(points, None)
        if point is None:
            return
        yield Point(point[0], point[1], None)


@interruptible
def budget_for_time(
    graph: fx.Graph, facts: GraphFacts, seconds: float, fuse: bool, host_bytes: int
) -> int | None:
    with unobserved(), without_collections():
        found: int | None = manager().hook.snugfit_budget_for_time(
            graph=graph, device=facts.device, seconds=seconds, fuse=fuse, facts=facts, host_bytes=host_bytes
        )
    return found
