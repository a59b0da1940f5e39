"""When each node's memory is alive in a step.

Node `i` of `n` runs at time `i`, the caller's loss at `n`, and the node's backward pass at `2n - i`.
"""

from dataclasses import dataclass

import torch
from torch import fx

from snugfit.internal.operators import Saved, saved_by_autograd
from snugfit_autoparallel._strategies.flow import maker, operands
from snugfit_autoparallel._strategies.strategies import Strategies


@dataclass
class Life:
    born: int
    last_read: int
    """In the forward pass, itself or through a view."""
    dies: int
    """The last time that it is needed at all."""
    saved: Saved
    is_view: bool


class GraphAnalyser:
    """Finds how long each node's value is alive, whichever strategies are chosen."""

    def __init__(self, strategies: Strategies) -> None:
        self._flow = strategies._flow

    def liveness_analysis(self) -> dict[fx.Node, Life]:
        """A value is alive from `born` to `dies`. Node `i` of `n` runs at `i`, and backward at `2n - i`."""
        flow, turn = self._flow, len(self._flow.nodes)
        lives = {
            node: Life(at, at, at, self._saved(node), maker(flow.facts.nodes[node].storage) is not node)
            for at, node in enumerate(flow.nodes)
        }
        for node in map(maker, flow.results):
            lives[node].last_read, lives[node].dies = turn, 2 * turn if flow.trains else turn
        for node, life in reversed(lives.items()):
            backward = 2 * turn - life.born
            life.dies = max(life.dies, backward * life.saved.output)
            for at, source in enumerate(map(maker, operands(node))):
                other, is_base = lives[source], life.is_view and at == 0
                other.last_read = max(other.last_read, life.last_read if is_base else life.born)
                needed = backward if at in life.saved.inputs else life.dies if is_base else life.born
                other.dies = max(other.dies, needed)
        return lives

    def _saved(self, node: fx.Node) -> Saved:
        call = self._flow.facts.nodes[node].call
        if node.op == "placeholder" or not self._flow.learns(node):
            return Saved()
        wanted = tuple(map(self._flow.learns, operands(node)))
        # On the meta device attention would take its quadratic form.
        is_unknown = call is None or call.op is torch.ops.aten.scaled_dot_product_attention.default
        saved = None if call is None or is_unknown else saved_by_autograd(call, wanted)
        return saved or Saved(frozenset(range(len(wanted))), True)
