"""How the activations that no plan can shrink grow with the input's length.

Two forward passes at different lengths show which tensors and which axes grow. An operator that treats each
position apart runs in pieces, with its neighbours. Any other, such as attention, needs whole operands, so
what is alive there sets the least memory. Each such figure is a fixed part and one that grows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import fx

from snugfit import SnugfitError
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.planning import Trace
from snugfit.plugin import Axis, GraphFacts, NodeFacts, axes_of
from snugfit_cli._analysis.planning import shapes_of, trace_of
from snugfit_cli._workloads.inputs import tensors_of
from snugfit_cli._workloads.workload import Workload

# A tensor that grows this much more than the length does is quadratic in it.
_FASTER = 1.4
# Loops are taken to have at most so many trips. More would need less memory, but crawl.
_TRIPS = 64


class Unpredictable(SnugfitError):
    """The shortened model cannot stand for the whole."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The ways to run it cannot be compared, as {cause}. `snugfit plan` and `snugfit limit` "
            "answer for a --budget, and `snugfit run` measures a call."
        )


@dataclass(frozen=True)
class Rising:
    """Bytes, for a length in units of the longer trace's."""

    fixed: float = 0.0
    linear: float = 0.0
    quadratic: float = 0.0

    def __add__(self, other: "Rising") -> "Rising":
        return Rising(self.fixed + other.fixed, self.linear + other.linear, self.quadratic + other.quadratic)

    def __mul__(self, count: float) -> "Rising":
        return Rising(self.fixed * count, self.linear * count, self.quadratic * count)

    def at(self, share: float) -> int:
        return math.ceil(max(self.fixed, 0) + self.linear * share + self.quadratic * share**2)


@dataclass(frozen=True)
class Least:
    """At one length."""

    working_bytes: int
    """With nothing saved."""
    checkpoint_bytes: int
    """The inputs of all layers, from which a backward pass makes the rest again."""
    outside_bytes: int
    """The inputs, and the previous call's results."""


@dataclass(frozen=True)
class Growth:
    length: int
    dimensions: int
    trains: bool
    whole: Sequence[Rising]
    """What is alive at each operator that needs whole operands."""
    widest: Sequence[Rising]
    """The same at the others."""
    handed_on: Rising
    """The most that one layer gives the next."""
    checkpoints: Rising
    results: Rising
    inputs: Rising
    other_length: int | None = None
    """If lengths are those of another size: its value in the traces. Only inputs and results follow that."""

    @property
    def eager_degree(self) -> int:
        """The power of the length by which the plain call's peak is bounded."""
        return 1 + any(each.quadratic > 1 for each in self.widest)

    def at(self, length: int) -> Least:
        share = 1 if self.other_length else (length / self.length) ** self.dimensions
        times = math.ceil(length / (self.other_length or length))
        whole, widest = (max((x.at(share) for x in each), default=0) for each in (self.whole, self.widest))
        handed_on, results = self.handed_on.at(share), self.results.at(share) * times
        working = max(whole, 2 * handed_on) + widest // _TRIPS
        # Each tensor also has a gradient, and attention adds its queries' up in float32.
        working = 2 * working + 2 * handed_on if self.trains else working + handed_on
        checkpoints = self.checkpoints.at(share) * self.trains
        return Least(working + results, checkpoints, self.inputs.at(share) * times + results)


def growth_of(workload: Workload, along: Sequence[str], length: int, asked: Trace) -> Growth:
    """The longer trace is at `length`. `asked` is the one at the workload's own sizes."""
    step, forward = workload.source.size_step, replace(workload, wants_gradients=False)
    lengths = length, length // (2 * step) * step or 2 * length
    inputs = [workload.inputs("meta", dict.fromkeys(along, each)) for each in lengths]
    own = shapes_of(workload.inputs("meta")) if not workload.request.train else None
    long, short = (
        asked if shapes_of(given) == own else whole_trace(forward, dict.fromkeys(along, each))
        for each, given in zip(lengths, inputs, strict=True)
    )
    if [each.target for each in _operators(long.facts)] != [each.target for each in _operators(short.facts)]:
        raise Unpredictable(f"{workload.request.model} runs other operators at {lengths[1]} than at {length}")
    pair = _Pair(workload, long.facts, short.facts, (lengths[1] / length) ** len(along))
    whole, widest = pair.alive()
    handed_on = pair.handed_on()
    return Growth(
        length,
        len(along),
        workload.request.train,
        whole,
        widest,
        max(handed_on.values(), key=lambda each: each.at(1), default=Rising()),
        sum((size * workload.repeats[layer] for layer, size in handed_on.items()), Rising()),
        pair.results(),
        pair.rising(*(sum(x.nbytes for _, x in tensors_of(each)) for each in inputs)),
    )


def whole_trace(workload: Workload, sizes: dict[str, int] | None = None) -> Trace:
    trace = trace_of(workload, workload.advised_outputs, sizes)
    if trace.capture.gap is not None:
        raise Unpredictable(f"the call cannot be traced whole: {trace.capture.gap}")
    return trace


def _operators(facts: GraphFacts) -> list[fx.Node]:
    return [node for node in facts.nodes if node.op == "call_function"]


class _Pair:
    def __init__(self, workload: Workload, long: GraphFacts, short: GraphFacts, share: float) -> None:
        self._workload, self._facts, self._share = workload, long.nodes, share
        self._nodes = _operators(long)
        self._short = dict(zip(self._nodes, map(short.nodes.__getitem__, _operators(short)), strict=True))
        self._results = {long.nodes[each].storage for each in list(long.nodes)[-1].all_input_nodes}
        self._weighted = {node for node in long.nodes if NodeInfo(node).is_parameter}
        for node in self._nodes:
            self._weighted.update([node] * (not self._weighted.isdisjoint(node.all_input_nodes)))

    def rising(self, long: int, short: int) -> Rising:
        if max(long / max(short, 1), short / max(long, 1)) > _FASTER * max(self._share, 1 / self._share):
            return Rising(quadratic=long)
        slope = max((long - short) / (1 - self._share), 0)
        return Rising(long - slope, slope)

    def _size(self, node: fx.Node) -> Rising:
        if node not in self._short:
            return Rising()
        # The allocator's rounding would make a small tensor seem to grow faster than it does.
        pair = self._facts[node], self._short[node]
        long, short = (min(x.allocated_bytes, getattr(x.value, "nbytes", x.allocated_bytes)) for x in pair)
        return self.rising(long, short) + Rising(pair[0].allocated_bytes - long)

    def _layer(self, node: fx.Node) -> str | None:
        return self._workload.layer_of(NodeInfo(node).module or "")

    def results(self) -> Rising:
        counts = self._workload.repeats
        return sum((self._size(x) * counts.get(self._layer(x) or "", 1) for x in self._results), Rising())

    def handed_on(self) -> dict[str, Rising]:
        found: dict[str, dict[fx.Node, Rising]] = {}
        for node in self._nodes:
            for storage in (self._facts[each].storage for each in node.all_input_nodes):
                if (layer := self._layer(storage)) not in (None, self._layer(node)):
                    found.setdefault(layer or "", {})[storage] = self._size(storage)
        return {layer: sum(sizes.values(), Rising()) for layer, sizes in found.items()}

    def alive(self) -> tuple[list[Rising], list[Rising]]:
        """Attention scores count only among the widest, as a plan makes them in pieces or not at all."""
        last = {
            self._facts[x].storage: at for at, n in enumerate(self._nodes) for x in (n, *n.all_input_nodes)
        }
        rows = [[Rising()] * (len(self._nodes) + 1) for _ in range(2)]
        for at, node in enumerate(self._nodes):
            if node in last and node not in self._results:
                size = self._size(node)
                for row in rows[bool(size.quadratic) and node in self._weighted :]:
                    row[at], row[last[node] + 1] = row[at] + size, row[last[node] + 1] + size * -1
        whole, every = (list(accumulate(row)) for row in rows)
        stubborn = (at for at, n in enumerate(self._nodes) if _needs_all(self._facts[n], self._short[n]))
        return list({whole[at] for at in stubborn}), list(set(every))


def _needs_all(long: NodeFacts, short: NodeFacts) -> bool:
    """No axis that grows divides all of its operands that grow, with each piece's result apart."""
    if long.call is None or short.call is None or not (long.allocated_bytes or isinstance(long.value, tuple)):
        return False
    pairs = list(zip(long.call.inputs, short.call.inputs, strict=True))
    growing = [at for at, (a, b) in enumerate(pairs) if a.shape != b.shape]

    def divides(axis: Axis) -> bool:
        alongs = [(axis.inputs[at], *pairs[at]) for at in growing]
        is_length = all(x is not None and a.shape[x.dim] != b.shape[x.dim] for x, a, b in alongs)
        return is_length and (axis.reduction is None or long.value == short.value)

    if not growing:  # Nothing shows whether it could be divided.
        return long.value == short.value and long.cost.flops > 0
    return not any(map(divides, axes_of(long.call)))
