"""The value of each tensor of a captured graph at one moment, in a graph that writes into nothing.

A write makes a new version of a storage, and a view is taken again from the latest version when it is read.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from snugfit.internal.effects import NO_GRADIENT, is_foreign, is_operator
from snugfit.internal.graphs import Emitter, NodeInfo, aten
from snugfit.internal.layouts import is_dense, memory_order, same_layout
from snugfit.internal.operators import infer, instances, named_arguments, substitute
from snugfit.internal.sizes import in_numbers
from snugfit.plugin import NodeFacts, OpCall, TensorMetadata
from snugfit_meta_prop._autodiff.nodes import StepInfo
from snugfit_meta_prop._autodiff.opaque import Inside, Opaque, by_autograd, with_copies
from snugfit_meta_prop._derivatives.recording import need_gradients


def with_gradient_of(value: Any, source: Any) -> Any:
    """A node's target: `value`, whose gradient goes to `source`, as after a write unseen by autograd."""
    return value, source


def is_inexact(value: Any) -> bool:
    return isinstance(value, TensorMetadata) and (value.dtype.is_floating_point or value.dtype.is_complex)


class TrackingEmitter(Emitter):
    """Knows which of its nodes require a gradient."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.tracked: set[fx.Node] = set()

    def add(self, target: Any, args: Any, kwargs: Any, name: str, value: Any) -> fx.Node:
        node = super().add(target, args, kwargs, name, value)
        if carries_gradient(node, self.tracked):
            self.tracked.add(node)
        return node

    def detached(self, node: fx.Node) -> fx.Node:
        return self.one(aten.detach.default, node) if node in self.tracked else node

    def need_gradients(self, op: Any, args: Any, kwargs: Any) -> tuple[list[bool], list[bool]] | None:
        """For the call's tensors afterwards, and for its results. Of several, some may need none."""
        wanted = tuple(each in self.tracked for each in instances((args, kwargs), fx.Node))
        call = OpCall(op, *substitute((args, kwargs), fx.Node, self.value))
        return need_gradients(in_numbers(call), wanted) if any(wanted) and not is_foreign(op) else None

    def regarded_as(self, value: fx.Node, source: fx.Node) -> fx.Node:
        if source not in self.tracked:
            return value
        values = self.value(value), self.value(source)
        pair = self.add(with_gradient_of, (value, source), {}, "unseen_write", values)
        NodeInfo(pair).passes_through = 0
        return self.add(operator.getitem, (pair, 0), {}, "item", values[0])


def carries_gradient(node: fx.Node, tracked: set[fx.Node]) -> bool:
    if NodeInfo(node).is_leaf:
        return True
    sources = node.all_input_nodes
    if node.target is operator.getitem and NodeInfo(sources[0]).passes_through == 1:
        at: Any = node.args[1]
        return sources[0].args[1 + at] in tracked
    results = instances(NodeInfo(node).tensor_meta, TensorMetadata)
    return (
        node.target not in NO_GRADIENT and not tracked.isdisjoint(sources) and any(map(is_inexact, results))
    )


class Versions:
    def __init__(self, emit: TrackingEmitter, facts: Mapping[fx.Node, NodeFacts]) -> None:
        self._emit, self._facts = emit, facts
        self.roots: dict[fx.Node, fx.Node] = {}
        self._views: dict[fx.Node, tuple[list[fx.Node], fx.Node]] = {}
        self._histories: dict[fx.Node, tuple[list[fx.Node], fx.Node]] = {}
        """A detached view has a gradient of its own, once something gives it one."""

    def read(self, node: fx.Node) -> fx.Node:
        if node in self.roots:
            return self.roots[node]
        sources = [self.read(each) for each in node.all_input_nodes]
        for table in (self._histories, self._views):
            if node in table and table[node][0] == sources:
                return table[node][1]
        view = self.copy(node)
        if node in self._histories:
            view = self._emit.regarded_as(view, self._histories[node][1])
            self._histories[node] = sources, view
        self._views[node] = sources, view
        return view

    def arguments(self, node: fx.Node) -> tuple[Any, Any]:
        def read(each: fx.Node) -> fx.Node:
            return self.read(each) if _sees_gradients(node) else self._emit.detached(self.read(each))

        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, read)
        return args, kwargs

    def copy(self, node: fx.Node) -> fx.Node:
        name = node.target.overloadpacket.__name__ if is_operator(node.target) else "item"  # type: ignore[union-attr]
        copy = self._emit.add(node.target, *self.arguments(node), name, self._facts[node].value)
        NodeInfo(copy).update(NodeInfo(node).provenance())
        NodeInfo(copy).is_spent = NodeInfo(node).is_spent
        return copy if node.target is not operator.getitem else self._as_autograd_has_it(copy)

    def _as_autograd_has_it(self, item: fx.Node) -> fx.Node:
        maker, at = item.all_input_nodes[0], item.args[1]
        if item not in self._emit.tracked or not is_operator(maker.target):
            return item
        before = len(list(instances(NodeInfo(maker).tensor_meta[:at], TensorMetadata)))
        flags = self._emit.need_gradients(maker.target, maker.args, dict(maker.kwargs))
        return item if flags is None or flags[1][before] else self._emit.detached(item)

    def _origin(self, view: fx.Node) -> tuple[fx.Node, list[fx.Node], int]:
        """The call that made a view, its tensors, and which of them is viewed. Two may share a storage."""
        origin: Any = view.args if view.target is operator.getitem else (view, 0)
        maker, item = origin
        tensors = list(instances((maker.args, maker.kwargs), fx.Node))
        call = self._facts[maker].call
        place = None if call is None else infer(call).aliases[item]
        assert place is not None, f"{view} is no view"
        return maker, tensors, place

    def parent(self, view: fx.Node) -> fx.Node:
        _, tensors, place = self._origin(view)
        return tensors[place]

    def root(self, node: fx.Node) -> fx.Node:
        return node if node in self.roots else self.root(self.parent(node))

    def has_own_history(self, view: fx.Node) -> bool:
        return view in self._histories and self.read(view) in self._emit.tracked

    def rename(self, node: fx.Node, value: fx.Node) -> None:
        """The same values, with another history."""
        if node in self.roots:
            self.roots[node] = value
        else:
            self._histories[node] = [self.read(each) for each in node.all_input_nodes], value

    def write(self, target: fx.Node, value: fx.Node) -> None:
        emit = self._emit
        if target in self.roots:
            before: TensorMetadata = self._facts[target].value
            if is_dense(before) and not same_layout(emit.value(value), before):
                value = emit.copy(value, memory_order(before))
            self.roots[target] = value
            return
        views = self._way_down(target)
        parent = self.parent(views[0])
        base = self.read(parent)
        if target.target is not aten.detach.default and _sees_gradients(target):
            changed = self._scattered(views, base, value)
            StepInfo(changed).through_view = parent in self.roots
            self.write(parent, changed)
            return
        changed = self._scattered(views, emit.detached(base), emit.detached(value))
        self.write(parent, emit.regarded_as(changed, base))
        self.rename(target, value)

    def _way_down(self, view: fx.Node) -> list[fx.Node]:
        """The views that a write undoes at once. One that repeats elements has no inverse of its own."""
        views = [view]
        while (parent := self.parent(views[0])) not in self.roots:
            views.insert(0, parent)
        repeating = (at for at, each in enumerate(views) if _may_repeat(each, self._facts[each].value))
        return views[next(repeating, -1) :]

    def _scattered(self, views: list[fx.Node], base: fx.Node, value: fx.Node) -> fx.Node:
        """`base` with `value` where the last of `views` is, each being a view of the one before."""
        if len(views) == 1 and (view := views[0]).target in _SCATTERS:
            named = named_arguments(view.target, view.args, view.kwargs)
            return _SCATTERS[view.target](self._emit, base, value, named)
        steps: list[tuple[Callable[..., Any], int, int, Any]] = []
        others: list[fx.Node] = []
        for view in views:
            maker, tensors, place = self._origin(view)
            args, kwargs = substitute((maker.args, dict(maker.kwargs)), fx.Node, lambda _: ...)
            item = 0 if maker is view else view.args[1]
            steps.append((with_copies(maker.target, args, kwargs, ()), len(tensors) - 1, place, item))
            others += [self._emit.detached(self.read(each)) for at, each in enumerate(tensors) if at != place]

        def scatter(value: torch.Tensor, base: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
            part = copy = base.clone()
            for take, count, place, item in steps:
                part, others = take(*others[:place], part, *others[place:count])[item], others[count:]
            part.copy_(value)
            return copy

        result = self._emit.value(base)
        target = Opaque(
            "scatter", by_autograd(scatter), scatter, lambda: Inside(None, *[in_numbers(result).nbytes] * 2)
        )
        node = self._emit.add(target, (value, base, *others), {}, target.name, (result,))
        NodeInfo(node).repeatable = True
        return self._emit.items(node, (result,))[0]  # type: ignore[no-any-return]


def _sees_gradients(node: fx.Node) -> bool:
    return node.target is operator.getitem or NodeInfo(node).grad_enabled


def _may_repeat(view: fx.Node, value: TensorMetadata) -> bool:
    spread = any(size > 1 and not step for size, step in zip(value.shape, value.stride, strict=True))
    return spread or view.target is aten.unfold.default


def _inverse(order: list[int]) -> list[int]:
    return [[dim % len(order) for dim in order].index(dim) for dim in range(len(order))]


_SCATTERS: dict[Any, Callable[[Emitter, fx.Node, fx.Node, dict[str, Any]], fx.Node]] = {
    aten.detach.default: lambda emit, base, value, named: value,
    aten.contiguous.default: lambda emit, base, value, named: value,
    aten.reshape.default: lambda emit, base, value, named: emit.reshape(value, emit.value(base).shape),
    aten.permute.default: lambda emit, base, value, named: emit.permute(value, _inverse(named["dims"])),
    aten.slice.Tensor: lambda emit, base, value, named: emit(
        aten.slice_scatter.default, base, value, named["dim"], named["start"], named["end"], named["step"]
    ),
    aten.diagonal.default: lambda emit, base, value, named: emit(
        aten.diagonal_scatter.default, base, value, named["offset"], named["dim1"], named["dim2"]
    ),
    aten.select.int: lambda emit, base, value, named: emit(
        aten.select_scatter.default, base, value, named["dim"], named["index"]
    ),
}
