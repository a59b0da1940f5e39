"""A trace with symbols, and the sizes at which it has been analysed."""

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import fx

from snugfit._call.call import Call
from snugfit._call.varying import Varying
from snugfit._graph.fitted import SymbolicGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._graph.sized import Extent, Shapes, with_numbers
from snugfit._operators.values import freeze, substitute
from snugfit._plan.hooks import analyse
from snugfit._plan.replay import as_it_stands
from snugfit._plan.traces import Trace
from snugfit._sizes.conditions import READING, Values, evaluated, late_names
from snugfit._sizes.symbols import Symbols, with_values
from snugfit._torch_private import unobserved

# A size is looked for among this many below its target, and the best of the highest few is taken.
_WINDOW, _CANDIDATES = 256, 24
_ROUNDED_UP, _SMALL_COUNT = 1.25, 3
_MOST_GROWTH, _HALVINGS = 1024.0, 16
_MOST_PRICED = 4096


class Corner(Trace):
    """A trace with symbols, analysed at some values. What it needs bounds what any call within it needs."""

    keeps_its_plan, cause = True, "a new range of sizes"

    def __init__(self, call: Call, sizes: "SizeRange", values: Values, device: torch.device | None) -> None:
        with with_values(values):
            super().__init__(call, device, sizes.capture.in_numbers())
        self.values, self.extent = values, sizes.extent(values)
        self.largest_share = 0.0
        """Of its bytes, in a call that it was asked to serve."""
        self.symbolic = SymbolicGraph(sizes.capture.graph, {name: values[name] for name in sizes.free})


class SizeRange:
    """The calls that take one path through the model, whatever their sizes."""

    def __init__(self, capture: Any, varying: Varying, symbols: Symbols) -> None:
        self.capture, self._varying, self.pins = capture, varying, symbols.pins
        self._conditions = symbols.conditions()
        self._formulas = {name: repr(size) for name, size in symbols.named.items() if not _is_reading(name)}
        self._bounds = {name: repr(bound) for name, bound in symbols.bounds.items()}
        self.free = [name for name, formula in self._formulas.items() if formula == name]
        """The symbols that are neither pinned nor follow from others."""
        self.guesses = self._conditions.late
        self.has_late_symbols = bool(self.guesses or late_names(" ".join(symbols.named)))
        self.is_sure = all(self._is_harmless(each, symbols.values) for each in self.guesses)
        """Whatever the data, the plain call does no more than the trace."""
        self._shapes = Shapes(NodeInfo(node).tensor_meta for node in capture.graph.nodes)
        self._uneven: list[fx.Graph] | None = None
        self._uneven_at = lru_cache(_MOST_PRICED)(self._priced)

    def _is_harmless(self, guess: str, values: Values) -> bool:
        """As those that operators make are: it holds for all but the very smallest counts."""
        names = late_names(guess)
        if any(map(_is_reading, names)):
            return False
        largest = {name: evaluated(self._bounds[name], values) for name in names}
        return all(
            evaluated(guess, {**values, **each}) for each in (largest, dict.fromkeys(names, _SMALL_COUNT))
        )

    def values_of(self, numbers: Sequence[int]) -> Values | None:
        """None if the model would take another path at these sizes."""
        values = self._varying.values_of(numbers)
        return self._with_counts(values) if values is not None and self._conditions.hold_at(values) else None

    @cached_property
    def replay(self) -> Callable[..., Any]:
        return as_it_stands(self.capture.graph)

    def extent(self, values: Values) -> Extent:
        return self._shapes.at(values)

    def corner(self, call: Call, values: Values, device: torch.device | None = None) -> Corner:
        """It is analysed as if it were on `device`."""
        return Corner(call, self, values, device)

    def is_priced(self, corner: Corner) -> bool:
        """An uneven workspace cannot be priced for a length that is known only as the call runs."""
        pairs = zip(self.capture.graph.nodes, corner.facts.nodes.values(), strict=True)
        uneven = (each for node, known in pairs if known.cost.is_uneven for each in node.all_input_nodes)
        return not (self._bounds and late_names(repr([NodeInfo(each).tensor_meta for each in uneven])))

    def uneven_bytes(self, values: Values, corner: Corner) -> int:
        """The most that the plain call may take beyond what it does at a corner that it lies within."""
        if self._uneven is None:
            pairs = zip(self.capture.graph.nodes, corner.facts.nodes.values(), strict=True)
            nodes = {_kind(node): node for node, known in pairs if known.cost.is_uneven}
            self._uneven = list(map(_alone, nodes.values()))
        return self._uneven_at(tuple(values.items()), corner.device)

    def _priced(self, values: Iterable[tuple[str, int]], device: torch.device) -> int:
        with with_values(dict(values)), unobserved():
            found = [analyse(with_numbers(each), device) for each in self._uneven or ()]
        passes = ((facts.step.eager if facts.step else facts).nodes.values() for facts in found)
        return max((known.cost.temporary_bytes for each in passes for known in each), default=0)

    def grown(self, values: Values, factor: float, steps: Values | None = None) -> Values:
        """Values in the range at which the tensors take up to `factor` times the bytes. Each may be asked to
        grow in `steps`.

        They are primes where they can be, and differ from each other, so that a plan that is made for them
        rests on no coincidence.
        """
        own = self.extent(values)
        names = [
            n
            for n in self.free
            if n not in self._bounds and self.extent(self._with(values, {n: 2 * values[n] + 1})) != own
        ]
        low, high = 1.0, _MOST_GROWTH
        for _ in range(_HALVINGS):
            middle = (low * high) ** 0.5
            scaled = self._with(values, {name: int(values[name] * middle) for name in names})
            low, high = (middle, high) if self.extent(scaled).share_of(own) <= factor else (low, middle)
        for name in names:
            values = self._towards(values, name, round(values[name] * low), (steps or {}).get(name, 1))
        return values

    def covering(self, values: Values, others: Sequence[Values], steps: Values) -> Values:
        """`values` grown in `steps` until none is less than in `others`, if that is in the range."""
        missing = {name: max(each[name] for each in (values, *others)) - values[name] for name in self.free}
        found = self._with(values, {x: values[x] + n + -n % steps[x] for x, n in missing.items()})
        return found if self._conditions.hold_at(found) else values

    def _towards(self, values: Values, name: str, target: int, step: int) -> Values:
        from sympy import nextprime, primefactors

        if (prime := int(nextprime(target - 1))) <= target * _ROUNDED_UP and target > values[name]:
            target = prime
        while (target := target - (target - values[name]) % step) > values[name]:
            window = range(target, max(values[name], target - _WINDOW), -step)
            tried = (self._with(values, {name: each}) for each in window if each not in values.values())
            if found := [each for each in tried if self._conditions.hold_at(each)][:_CANDIDATES]:
                return max(found, key=lambda each: max(primefactors(each[name])))
            target = (target + values[name]) // 2
        return values

    def _with(self, values: Values, changes: Values) -> Values:
        changed, early = {**values, **changes}, self._formulas.keys() - self._bounds
        return self._with_counts(
            {n: int(evaluated(self._formulas[n], changed)) for n in values if n in early}
        )

    def _with_counts(self, early: Values) -> Values:
        """A count is taken just above its bound, where it equals no other size by chance, or else at it."""
        from sympy import nextprime

        values = dict(early)
        for name, bound in self._bounds.items():
            if self._formulas[name] != name:
                values[name] = int(evaluated(self._formulas[name], values))
                continue
            most = int(evaluated(bound, values))
            values[name] = int(nextprime(most))
            own = (each for each in self.guesses if name in each and late_names(each) <= values.keys())
            if not all(evaluated(each, values) for each in own):
                values[name] = most
        return values


def _is_reading(name: str) -> bool:
    return name.startswith(READING) and bool(late_names(name))


def _kind(node: fx.Node) -> Hashable:
    arguments = substitute((node.args, node.kwargs), fx.Node, lambda each: NodeInfo(each).tensor_meta)
    function = NodeInfo(node).function
    return function.key if function else node.target, freeze(arguments), NodeInfo(node).requires_grad


def _alone(node: fx.Node) -> fx.Graph:
    graph, copies = fx.Graph(), {}
    for source in node.all_input_nodes:
        copies[source] = graph.placeholder(source.name)
        info, given = NodeInfo(copies[source]), NodeInfo(source)
        info.tensor_meta, info.requires_grad = given.tensor_meta, given.requires_grad
    copies[node] = graph.node_copy(node, copies.__getitem__)
    items = [
        graph.node_copy(each, copies.__getitem__) for each in node.users if each.target is operator.getitem
    ]
    graph.output(tuple(items or [copies[node]]))
    return graph
