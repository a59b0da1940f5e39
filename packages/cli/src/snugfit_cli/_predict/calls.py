"""The time that a plan is likely to take within a budget, from the prices of one layer of each kind.

A plan keeps each layer's input, on the host if it must. Of the results of products it keeps those that save
the most time for their bytes, and it makes the rest again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from snugfit.internal.devices import hardware
from snugfit.internal.graphs import NodeInfo
from snugfit.internal.memory import Use
from snugfit.internal.planning import Trace
from snugfit.plugin import GraphFacts, NodeFacts
from snugfit_cli._analysis.stretch import eager_facts, whole_timeline
from snugfit_cli._predict.growth import Least
from snugfit_cli._workloads.workload import Workload

# What fused kernels leave of the time outside products. These constants were fitted to plans
# of Llama-shaped models on 512 to 131,072 tokens, and `test_command_ways.py` holds them against such plans.
_FUSED_SHARE = 0.55
# A plan gives its loops this many times their least memory before it keeps anything.
_AT_EASE = 1.5
# What loops lose at the least memory: a share of the time, and so many more launches of each kernel.
_LOOP_COST, _MORE_LAUNCHES = 0.15, 4
_FLOPS_OF_A_PRODUCT = 16


@dataclass(frozen=True)
class CallForecast:
    device_bytes: int
    host_bytes: int
    seconds: float
    recomputed_share: float = 0.0
    """Of the forward pass's products."""


@dataclass(frozen=True)
class CallCosts:
    eager_bytes: int
    """Without the weights' gradients."""
    eager_seconds: float
    fused_seconds: float
    products: Sequence[tuple[int, float]]
    """The bytes and seconds of those that a backward pass needs, the most worth keeping first."""
    cheap_seconds: float
    """To make the rest of the layers' tensors again."""
    fixed_bytes: int
    """Tensors of a weight's size: its gradient as a loop adds it up, or its unpacked form."""
    link_bytes_per_second: float
    launch_seconds: float
    """To start each kernel once."""

    def least_bytes(self, least: Least) -> int:
        return self.fixed_bytes + least.working_bytes

    def within(self, room: int, least: Least, has_host: bool) -> CallForecast | None:
        if self.eager_bytes <= room:
            return CallForecast(self.eager_bytes, 0, self.eager_seconds)
        floor = self.least_bytes(least)
        away = max(floor + least.checkpoint_bytes - room, 0)
        if floor > room or (away and not has_host):
            return None
        away = least.checkpoint_bytes if away else 0
        # The fixed bytes are a bound, and are needed only around the largest weights.
        spare = room - floor - least.checkpoint_bytes + away + self.fixed_bytes // 4
        ease = min(spare, wanted := int((_AT_EASE - 1) * least.working_bytes) + 1)
        spare, again = spare - ease, 0.0
        for size, seconds in self.products:
            kept = min(size, spare)
            spare, again = spare - kept, again + seconds * (1 - kept / size)
        seconds = (self.fused_seconds + self.cheap_seconds + again) * (1 + _LOOP_COST * (1 - ease / wanted))
        seconds += _MORE_LAUNCHES * self.launch_seconds * (1 - ease / wanted)
        # Copies hide under the work, if that takes as long.
        seconds = max(seconds, 2 * away / self.link_bytes_per_second)
        return CallForecast(room, away, seconds, again / (sum(each for _, each in self.products) or 1))


def costs_of(workload: Workload, trace: Trace) -> CallCosts:
    facts, timeline = eager_facts(trace), whole_timeline(workload, trace)
    needed, fused, cheap, products = _read_backward(facts), 0.0, 0.0, []
    kernels = 0
    for node, known in facts.nodes.items():
        layer = workload.layer_of(NodeInfo(node).module or "")
        count, is_product = workload.repeats.get(layer or "", 1), _is_product(known)
        seconds = count * known.cost.seconds * (1 if is_product else _FUSED_SHARE)
        fused += seconds
        kernels += count * bool(known.allocated_bytes)
        if layer and node in needed:
            cheap += seconds * (not is_product)
            products += [(count * _result_bytes(facts, node), seconds)] * is_product
    weights = [each for _, each in workload.weights()]
    trained = [each.numel() for each in weights if each.requires_grad and workload.request.train]
    packed = [each.numel() for each in weights if not each.is_floating_point()]
    return CallCosts(
        eager_bytes=max(timeline.totals(Use.ACTIVATIONS, Use.WORKSPACE)) + _largest_gradient(workload),
        eager_seconds=timeline.seconds,
        fused_seconds=fused,
        products=sorted((each for each in products if each[0]), key=lambda each: -each[1] / each[0]),
        cheap_seconds=cheap,
        # A sum in float32, and the gradient that is made of it. A byte of codes is at most two weights.
        fixed_bytes=6 * max(trained, default=0) + 4 * workload.setup.dtype.itemsize * max(packed, default=0),
        link_bytes_per_second=hardware(workload.device).link_bytes_per_second,
        launch_seconds=kernels * hardware(workload.device).rates.launch_seconds,
    )


def _largest_gradient(workload: Workload) -> int:
    """It is an activation until it has been added to the one that is kept."""
    weights = workload.model.parameters() if workload.request.train else ()
    return max((each.nbytes for each in weights if each.requires_grad), default=0)


def _result_bytes(facts: GraphFacts, node: fx.Node) -> int:
    parts = node.users if isinstance(facts.nodes[node].value, tuple) else ()
    return sum(facts.nodes[each].allocated_bytes for each in (node, *parts))


def _is_product(known: NodeFacts) -> bool:
    values = [*(known.call.inputs if known.call else ()), known.value]
    return known.cost.flops > _FLOPS_OF_A_PRODUCT * max(getattr(each, "numel", 0) for each in values)


def _read_backward(facts: GraphFacts) -> set[fx.Node]:
    """The forward pass's operators that lead to what the backward pass reads."""
    found: set[fx.Node] = set()
    for node in reversed(list(facts.nodes)):
        if NodeInfo(node).backward or node in found:
            found.update(each for each in node.all_input_nodes if not NodeInfo(each).backward)
    return found
