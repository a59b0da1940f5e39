"""When each node's memory is alive in a step.

Node `i` of `n` runs at time `i`, the caller's loss at `n`, and the node's backward pass at `2n - i`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import fx

from snugfit._graph.infer import plain_dispatch, storage_id
from snugfit._graph.values import instances, substitute
from snugfit._torch_private import unobserved
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_autoparallel._flow import maker, operands
from snugfit_autoparallel._strategies import StrategiesConstructor


@dataclass(frozen=True)
class Saved:
    """What autograd keeps of one call."""

    inputs: frozenset[int] = frozenset()
    output: bool = False
    other_bytes: int = 0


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

    def __init__(self, strategies: StrategiesConstructor) -> None:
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
        if call is None or not self._flow.learns(node):
            return Saved()
        return _saved(call, tuple(map(self._flow.learns, operands(node))))


@lru_cache(maxsize=1 << 12)
def _saved(call: OpCall, wanted: tuple[bool, ...]) -> Saved:
    everything, kept = Saved(frozenset(range(len(wanted))), True), list[torch.Tensor]()
    # On the meta device it would take its quadratic form.
    if call.op is torch.ops.aten.scaled_dot_product_attention.default:
        return everything
    with unobserved(), plain_dispatch(), torch.inference_mode(False), torch.enable_grad():
        inputs = [
            torch.empty_strided(each.shape, each.stride, dtype=each.dtype, device="meta").requires_grad_(flag)
            for each, flag in zip(call.inputs, wanted, strict=True)
        ]
        supply = iter(inputs)
        args, kwargs = substitute((call.args, call.kwargs), TensorMetadata, lambda _: next(supply))
        try:
            with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: torch.empty(0)):
                outputs = set(map(storage_id, instances(call.op(*args, **kwargs), torch.Tensor)))
        except (RuntimeError, NotImplementedError):
            return everything
        sizes = {storage_id(each): each.untyped_storage().nbytes() for each in kept}
        places = frozenset(at for at, each in enumerate(inputs) if storage_id(each) in sizes)
        others = sizes.keys() - outputs - set(map(storage_id, inputs))
    return Saved(places, not outputs.isdisjoint(sizes), sum(sizes[each] for each in others))
