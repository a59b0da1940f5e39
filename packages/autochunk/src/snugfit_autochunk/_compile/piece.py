"""A run of operators as one call, compiled for each shape that it will meet."""

import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import fx

from snugfit.internal.calls import Fetched
from snugfit.internal.devices import Settings
from snugfit.internal.operators import substitute
from snugfit.internal.text import warn
from snugfit.plugin import GraphFacts, TensorMetadata
from snugfit_autochunk._compile.footprint import footprint
from snugfit_autochunk._torch_private import inductor

T = TypeVar("T")

_MOST_KEPT = 256
_ALIGNMENT = 16


@dataclass(frozen=True)
class Variant:
    function: Callable[..., Any]
    peak_bytes: int
    """Its outputs included."""
    seconds: float


_variants: OrderedDict[Hashable, Any] = OrderedDict()
"""Under a device, None says that nothing compiles for it."""


def compiled_once(key: Hashable, compile: Callable[[], T]) -> T:
    """Equal pieces, as in repeated layers, share their code."""
    if key not in _variants:
        _variants[key] = compile()
        if len(_variants) > _MOST_KEPT:
            _variants.popitem(last=False)
    return _variants[key]  # type: ignore[no-any-return]


def has_compiler(device: torch.device) -> bool:
    """False once `report_failure` has found that it has none."""
    return device not in _variants


def report_failure(error: Exception, device: torch.device) -> None:
    """Warns of a piece that did not compile. If the simplest does not either, no more will be tried."""
    cause = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0].rstrip(".")
    graph = fx.Graph()
    graph.output((graph.call_function(torch.ops.aten.neg.default, (graph.placeholder("source"),)),))
    source = TensorMetadata((64,), (1,), torch.float32, device)
    try:
        inductor(fx.GraphModule(torch.nn.Module(), graph), [source], [True])
    except Exception:
        _variants[device] = None
        needs = "a C++ compiler" if device.type == "cpu" else "Triton and a C compiler"
        warn(
            f"Inductor, which needs {needs}, does not work here. Plans run uncompiled: {cause}. "
            "The results are the same. Install what it needs, or leave out compile=True."
        )
    else:
        message = (
            f"A part of the plan runs uncompiled: {cause}. The results are the same, and only its speed "
            "suffers. Another version of torch may compile it; leave out compile=True to skip the attempt."
        )
        # The same fault comes up for each layer and size.
        compiled_once(("failed", re.sub(r"\d+", "", cause)), lambda: warn(message))


class Piece:
    """A node's target. Inputs that it was not compiled for run through the plain graph."""

    kind: Hashable = None

    def __init__(self, graph: fx.Graph, name: str, aligned: Sequence[bool]) -> None:
        self.__name__, self._graph, self._aligned = name, graph, aligned
        self._plain = fx.GraphModule(torch.nn.Module(), graph)
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *inputs: Any) -> Any:
        run = self._bound(tuple([each if type(each) is int else _layout(each) for each in inputs]), inputs)
        pairs = zip(inputs, self._aligned, strict=True)
        # Inductor would copy a tensor that is not aligned as it expects, and needs an address for each.
        if run is None or any(
            isinstance(t, Fetched) or (a and type(t) is not int and t.is_cuda and t.data_ptr() % _ALIGNMENT)
            for t, a in pairs
        ):
            return self._plain.forward(*inputs)
        return run()

    def _bound(self, layouts: tuple[Any, ...], inputs: Sequence[Any]) -> Callable[[], Any] | None:
        function = self._functions.get(layouts)
        return function and partial(function, *[each for each in inputs if type(each) is not int])

    def prepare(self, inputs: Sequence[TensorMetadata | int], facts: GraphFacts) -> Variant:
        """Compiles for these inputs."""
        module = self._specialised(inputs)
        tensors = [each for each in inputs if not isinstance(each, int)]
        aligned = [
            flag for each, flag in zip(inputs, self._aligned, strict=True) if not isinstance(each, int)
        ]

        def compile() -> Variant:
            function, (source,) = inductor(module, tensors, aligned)
            return Variant(function, *footprint(source, tensors, facts))

        variant = compiled_once((module.code, tuple(tensors), tuple(aligned), Settings.now()), compile)
        self._functions[tuple([each if isinstance(each, int) else each[:2] for each in inputs])] = (
            variant.function
        )
        return variant

    def _specialised(self, inputs: Sequence[object]) -> fx.GraphModule:
        """With integers as constants, and names that say nothing of the layer."""
        graph, given = fx.Graph(), iter(inputs)
        copies: dict[fx.Node, Any] = {}
        for node in self._graph.nodes:
            if node.op == "placeholder":
                value = next(given)
                copies[node] = value if isinstance(value, int) else graph.placeholder(f"input_{len(copies)}")
            else:
                args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, copies.__getitem__)
                copies[node] = graph.create_node(node.op, node.target, args, kwargs)
        return fx.GraphModule(torch.nn.Module(), graph)


def _layout(tensor: torch.Tensor) -> Hashable:
    return tuple(tensor.shape), tensor.stride()
