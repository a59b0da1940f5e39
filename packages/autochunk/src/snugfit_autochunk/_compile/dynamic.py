"""A run of operators that is compiled once, with symbols for the sizes that change from call to call."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from torch import fx

from snugfit.internal.devices import Settings
from snugfit.internal.effects import is_operator
from snugfit.internal.graphs import NodeInfo, Outcome
from snugfit.internal.operators import instances, substitute
from snugfit.internal.planning import analyse
from snugfit.internal.sizes import (
    LEARNING,
    Conditions,
    Size,
    Symbols,
    Values,
    evaluated,
    mapped,
    strides_like,
    to_torch,
    with_values,
)
from snugfit.plugin import Cost, TensorMetadata
from snugfit_autochunk._compile.footprint import footprint
from snugfit_autochunk._compile.piece import Piece, compiled_once
from snugfit_autochunk._torch_private import inductor

Inputs = Sequence[TensorMetadata | int]
_MOST_LAYOUTS = 256


@dataclass(frozen=True)
class _Compiled:
    function: Callable[..., Any]
    source: str
    places: dict[str, int]
    """For each symbol: where it stands alone among the numbers of the inputs."""
    formulas: str
    """Those of all the numbers."""
    conditions: Conditions

    def values_for(self, inputs: Any) -> Values | None:
        numbers = _numbers(inputs)
        values = {name: numbers[at] for name, at in self.places.items()}
        if not self.conditions.hold_at(values):
            return None
        pairs = zip(evaluated(self.formulas, values), numbers, strict=True)
        return values if all(a == b or b is None for a, b in pairs) else None


class DynamicPiece(Piece):
    """Inputs that do not meet Inductor's conditions run through the plain graph, so its price covers both."""

    def compile(self, examples: Sequence[Inputs], device: torch.device) -> None:
        """What differs between `examples` becomes a symbol."""
        self._device, module = device, self._specialised([None] * len(examples[0]))
        self.kind = module.code, tuple(map(tuple, examples)), tuple(self._aligned), Settings.now()
        self._compiled = compiled_once(self.kind, lambda: _compiled(module, examples, self._aligned))
        self._values = lru_cache(_MOST_LAYOUTS)(self._compiled.values_for)
        self.outcome = lru_cache(_MOST_LAYOUTS)(self._outcome)

    def _bound(self, layouts: tuple[Any, ...], inputs: Sequence[Any]) -> Callable[[], Any] | None:
        if (values := self._values(layouts)) is None:
            return None
        return lambda: self._compiled.function(*values.values(), *(x for x in inputs if type(x) is not int))

    def _outcome(self, inputs: Inputs) -> Outcome:
        graph = mapped(self._graph, lambda each: each)
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            NodeInfo(node).tensor_meta = value
        plain = analyse(graph, self._device)
        peak, seconds = plain.peak_bytes, plain.seconds
        if (values := self._compiled.values_for(inputs)) is not None:
            tensors = instances(inputs, TensorMetadata)
            own, seconds = footprint(self._compiled.source, [*values.values(), *tensors], plain)
            peak = max(peak, own)
        results = [plain.nodes[each].value for each in instances(graph.output_node().args, fx.Node)]
        is_uneven = any(each.cost.is_uneven for each in plain.nodes.values())
        return Outcome(tuple(results), Cost(plain.flops, peak, seconds, is_uneven=is_uneven))


def _numbers(inputs: Any) -> list[Any]:
    """The lengths, the integers, and then the strides. None stands for a stride that is never used."""
    tensors = [each for each in inputs if not isinstance(each, int)]
    lengths = [size for shape, *_ in tensors for size in shape]
    strides = [None if type(n) is int and n == 1 else s for t in tensors for n, s in zip(*t[:2], strict=True)]
    return [*lengths, *(each for each in inputs if isinstance(each, int)), *strides]


def _compiled(module: fx.GraphModule, examples: Sequence[Inputs], aligned: Sequence[bool]) -> _Compiled:
    symbols, made = Symbols(), dict[tuple[int, ...], int]()
    # The largest piece comes first, as Inductor tunes its kernels to the example.
    examples = sorted(examples, key=lambda each: -sum(x.numel for x in instances(each, TensorMetadata)))
    names = (f"size{at}" for at in count())

    def size(values: tuple[int, ...], least: int = 2) -> int:
        if len(set(values)) > 1 and values not in made:
            made[values] = symbols.new(next(names), values[0], least)
        return made.get(values, values[0])

    def tensor(values: Sequence[Any]) -> TensorMetadata:
        shape = tuple(map(size, zip(*(each.shape for each in values), strict=True)))
        dense = [strides_like(each, each.shape) for each in values]
        stride = strides_like(values[0], shape) if None not in dense else None
        stride = stride or tuple(map(size, zip(*(each.stride for each in values), strict=True)))
        return TensorMetadata(shape, stride, *values[0][2:])

    with symbols.followed():
        columns = list(zip(*examples, strict=True))
        tensors = {at: tensor(each) for at, each in enumerate(columns) if not isinstance(each[0], int)}
        inputs = [tensors[at] if at in tensors else size(each, 0) for at, each in enumerate(columns)]
        numbers = _numbers(inputs)
        places = {name: [id(x) for x in numbers].index(id(size)) for name, size in symbols.named.items()}
        formulas = f"[{', '.join(map(repr, numbers))}]"
        flags = [True] * len(places) + [aligned[at] for at in tensors]
        given = to_torch([*symbols.named.values(), *tensors.values()])
        taking = _taking_symbols(module, inputs, list(symbols.named.values()))
    with with_values(None):
        function, (source,) = inductor(taking, given, flags, symbols.environment)
    return _Compiled(function, source, places, formulas, symbols.conditions())


def _taking_symbols(module: fx.GraphModule, inputs: Sequence[Any], symbols: Sequence[Size]) -> fx.GraphModule:
    """It takes each symbol and then the tensors, and no other integers."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    own = {id(each): graph.placeholder(repr(each)) for each in symbols}
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        copies[node] = own.get(id(value), value) if isinstance(value, int) else graph.placeholder(node.name)
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(torch.nn.Module(), graph)


def spell_out_sizes(graph: fx.Graph) -> None:
    """Gives each size among an operator's arguments a node, so that a piece takes it as an input."""
    nodes: dict[Any, fx.Node] = {}

    def node_for(size: Any) -> Any:
        if isinstance(size, int) and size not in nodes:
            with graph.inserting_before(node):
                nodes[size] = graph.call_function(operator.index, (size,))
            NodeInfo(nodes[size]).tensor_meta = size
        return nodes.get(size, size)

    for node in list(graph.nodes):
        if is_operator(node.target) and node.target not in LEARNING:
            node.args, node.kwargs = substitute((node.args, dict(node.kwargs)), Size, node_for)
