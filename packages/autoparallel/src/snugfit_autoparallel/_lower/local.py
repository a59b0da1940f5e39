"""A rank's program, traced: its exact peak, and its form within a budget."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.calls import unobserved
from snugfit.internal.graphs import Adjoint, Backward, NodeInfo
from snugfit.internal.memory import Timeline
from snugfit.internal.planning import Trace, capture_of, fit_graph
from snugfit.internal.plugins import manager
from snugfit.internal.ranks import Team, is_ordered
from snugfit.internal.sizes import SymbolicGraph, Values, followed, in_numbers, only_numbers
from snugfit.plugin import Call, FittedGraph
from snugfit_autoparallel._comm.operators import whole_bytes
from snugfit_autoparallel._comm.rank import Rank
from snugfit_autoparallel._lower.attention import Ring
from snugfit_autoparallel._lower.norms import Spread
from snugfit_autoparallel._lower.program import RankProgram
from snugfit_autoparallel._lower.routes import follow_back
from snugfit_autoparallel._strategies.consistency import Route
from snugfit_autoparallel._strategies.flow import DataFlow


@dataclass(frozen=True)
class Fitting:
    """The options of `snugfit.fit` that each rank's program is fitted with."""

    fuse: bool = True
    compile: bool = False
    host_bytes: int = 0
    budget_bytes: int | None = None
    """For one call, if that is to have less than the state leaves."""


class LocalTrace:
    def __init__(self, program: RankProgram, with_gradients: Container[str] = ()) -> None:
        """The parameters `with_gradients` have one already."""
        self._program, self._with_gradients = program, with_gradients
        with unobserved(), torch.inference_mode(False):
            # Tensors on the meta device are traced as if they were where the first real one is.
            self._anchor = torch.empty(1, device=program.flow.device)
        self._capture: Any = None
        self._call, self._capture = self._captured(program)
        with _modes_of(program.flow):
            self.trace = Trace(self._call, program.flow.priced.device, self._capture)
        self._symbolic: SymbolicGraph | None = None
        self.fitted: FittedGraph | None = None

    def generalise(self, program: RankProgram, values: Values) -> None:
        """`program` is the same one with symbols, which are followed. A plan then serves other sizes too."""
        self._call, self._capture = self._captured(program)
        self._symbolic = SymbolicGraph(self._capture.graph, values)

    def _captured(self, program: RankProgram) -> tuple[Call, Any]:
        flow, own = program.flow, self._program
        with _modes_of(flow):
            with unobserved():
                inputs = [_stand_in(own, node) for node in own.flow.inputs]
                seed = torch.zeros((), dtype=torch.int64, device="cpu")
            call = Call(partial(_after_anchor, program), [self._anchor, *inputs, seed], {})
            call._stays_flat = True
            if self._capture is None:
                capture: Any = capture_of(call)
            else:
                shapes = [self._anchor.shape, *(program.stored(node).shape for node in flow.inputs)]
                capture = _with_symbols(self._capture, call, shapes)
            if capture.gap is not None:
                raise capture.error or AssertionError(str(capture.gap))
            with unobserved():
                self._spell_out_backwards(capture.graph)
        for node, twin in zip(flow.inputs, capture.graph.find_nodes(op="placeholder")[1:], strict=False):
            NodeInfo(twin).is_parameter = node in flow.parameters
            NodeInfo(twin).has_gradient = flow.parameters.get(node, "") in self._with_gradients
        return call, capture

    def _spell_out_backwards(self, graph: fx.Graph) -> None:
        """Our own `Function`s are then analysed and fitted as ordinary operators, which hold nothing."""
        way_back = cache(self._way_back)
        for node in graph.nodes:
            function = NodeInfo(node).function
            if function is None or not (given := function.apply.args[1:]):
                continue
            if isinstance(given[0], Route):
                (value,), (_, route, rank) = NodeInfo(node).tensor_meta, given
                # Nothing reads the anchor.
                adjoint = Adjoint(way_back(value.shape, value.dtype, route, rank), [0, 0], [0])
                NodeInfo(node).function = replace(function, backward=Backward([adjoint], only_moves=True))
            elif isinstance(given[-1], Ring | Spread) and function.backward is not None:
                NodeInfo(node).function = replace(function, backward=Backward(function.backward.adjoints))

    def _way_back(self, shape: Sequence[int], dtype: torch.dtype, route: Route, rank: Rank) -> fx.Graph:
        blanks = torch.empty(in_numbers(shape), dtype=dtype, device="meta"), self._anchor
        call = Call(lambda each, _: follow_back(each, route, rank), blanks, {})
        with only_numbers():
            capture = capture_of(call)
        return (_with_symbols(capture, call, [shape, self._anchor.shape]) if followed() else capture).graph

    @property
    def timeline(self) -> Timeline:
        return self.trace.timeline(self.fitted)

    def collectives(self) -> Counter[tuple[str, int, int]]:
        """Over both passes, with nothing recomputed: each one's kind, mesh axis and bytes."""
        facts = self.trace.facts.step.eager if self.trace.facts.step else self.trace.facts
        calls = [known.call for node, known in facts.nodes.items() if known.call and is_ordered(node.target)]
        kinds = ((call.op.overloadpacket.__name__, call) for call in calls if call.inputs[0].numel)
        return Counter((k, x["axis"], whole_bytes(k, x.inputs[0].nbytes, x["size"])) for k, x in kinds)

    def fit(self, budget_bytes: int, options: Fitting, team: Team | None = None) -> FittedGraph:
        """Chunks and rematerialises. Raises `BudgetError`. All of a `team` do so together."""
        trace, budget = self.trace, max(budget_bytes - self.trace.capture.constant_bytes, 1)
        NodeInfo((self._symbolic or trace).graph.output_node()).team = team
        self.fitted = fit_graph(
            trace.graph,
            trace.facts,
            budget,
            options.fuse,
            options.compile,
            False,
            self._symbolic,
            options.host_bytes,
        )
        return self.fitted

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        assert self.fitted is not None
        given = [self._anchor, *(each.contiguous() for each in inputs)]
        bound = self._capture.bind(Call(self._call.function, given, {})) if self._has_state(given) else given
        outputs = self.fitted.module.forward(*(bound or given))
        return self._capture.finish(self._call, outputs)  # type: ignore[no-any-return]

    def _has_state(self, given: Sequence[torch.Tensor]) -> bool:
        """A custom `Function` may read tensors that it is not given."""
        return len(self.trace.inputs) > len(given)


def _after_anchor(program: RankProgram, _: torch.Tensor, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
    return program(*inputs)


def _stand_in(program: RankProgram, node: fx.Node) -> torch.Tensor:
    value = program.stored(node)
    is_elsewhere = value.device != program.flow.device
    blank = torch.empty(value.shape, dtype=value.dtype, device=value.device if is_elsewhere else "meta")
    return blank.requires_grad_(program.flow.learns(node))


def can_be_fitted(program: RankProgram) -> bool:
    """A rank with an empty shard runs other operators than the rest, and so could not follow their plan."""
    has_planner = bool(manager().hook.snugfit_fit_graph.get_hookimpls())
    return has_planner and not any(
        cut.leaves_one_idle for each in program.chosen.values() for cut in each.cuts
    )


def _with_symbols(capture: Any, call: Call, shapes: Sequence[Sequence[int]]) -> Any:
    with unobserved():
        general = capture.with_symbols(call, [size for shape in shapes for size in shape], None, set())
    if isinstance(general, str):
        raise ValueError(general)
    return general


@contextmanager
def _modes_of(flow: DataFlow) -> Iterator[None]:
    """The graph has its casts already."""
    without_autocast = torch.autocast(flow.device.type, enabled=False)
    with torch.inference_mode(False), torch.set_grad_enabled(flow.trains), without_autocast:
        yield
