"""What follows a pure graph, under autograd: the writes into inputs, and outputs that share memory."""

import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from snugfit.internal.graphs import NodeInfo, aten
from snugfit_meta_prop._autodiff.versions import TrackingEmitter, Versions, with_gradient_of


class Epilogue:
    """Its graph takes the call's inputs, and then a list of the pure graph's `results`.

    Methods take nodes of the captured graph. `inputs` maps its placeholders to those of the pure graph.
    """

    def __init__(
        self,
        emit: TrackingEmitter,
        versions: Versions,
        inputs: Mapping[fx.Node, fx.Node],
        statistics: Container[fx.Node],
    ) -> None:
        self._emit, self._versions, self._inputs, self._statistics = emit, versions, inputs, statistics
        self.graph, self.results = fx.Graph(), list[fx.Node]()
        self._made = {node: self.graph.placeholder(node.name) for node in inputs}
        self._taken = self.graph.placeholder("results")
        self._taken.target = self._taken.name  # An input may have that name too.

    def copy(self, node: fx.Node) -> fx.Node:
        return self.graph.node_copy(node, self.tensor)

    def take(self, node: fx.Node) -> None:
        """Makes it a result, even if it is a view."""
        self._made[node] = self._result(self._versions.read(node))

    def tensor(self, node: fx.Node) -> fx.Node:
        """A view is taken again here, from a result or an input, so that autograd knows it for one."""
        if node not in self._made and node in self._versions.roots:
            self.take(node)
        elif node not in self._made:
            view = self.copy(node)
            if self._versions.has_own_history(node):
                history = self._result(self._versions.read(node))
                view = self.graph.call_function(with_history, (view, history))
            elif not NodeInfo(node).grad_enabled and node.target is not operator.getitem:
                view = self.graph.call_function(aten.detach.default, (view,))
            self._made[node] = view
        return self._made[node]

    def write_back(self, node: fx.Node) -> None:
        value = self._versions.roots[node]
        write: Callable[..., Any] = aten.copy_.default
        is_unseen = _before_unseen_writes(value) is self._inputs[node] or NodeInfo(node).is_leaf
        if is_unseen or value not in self._emit.tracked:
            value = self._emit.detached(value)
            write = set_statistic if node in self._statistics else set_values
        self.graph.call_function(write, (self._made[node], self._result(value)))

    def _result(self, value: fx.Node) -> fx.Node:
        self.results.append(value)
        return self.graph.call_function(operator.getitem, (self._taken, len(self.results) - 1))


def _before_unseen_writes(value: fx.Node) -> fx.Node:
    while value.target is operator.getitem and value.all_input_nodes[0].target is with_gradient_of:
        value = value.all_input_nodes[0].all_input_nodes[-1]
    return value


def set_values(target: Tensor, values: Tensor) -> None:
    target.detach().copy_(values)


def set_statistic(target: Tensor, values: Tensor) -> None:
    """A norm saves its running statistics, and its own update does not count as a write into them.

    One that counted would fail the backward pass of an earlier call that ran as it is.
    """
    target.data.copy_(values)


def with_history(memory: Tensor, history: Tensor) -> Any:
    """`memory`, whose gradient goes to `history`. Both hold the same values."""
    return _WithHistory.apply([memory], history)


class _WithHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: list[Tensor], history: Tensor) -> Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients
