"""Writes the copies of a loop whose operands or results stay on the host."""

from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.plugin import Cost
from snugfit_autochunk._emit.builder import Builder, Writer
from snugfit_autochunk._emit.cutter import Cutter, Span, piece_of
from snugfit_autochunk._graphs import PlanInfo
from snugfit_autochunk._run.pieces import copy_next, pieces_from, pieces_to
from snugfit_autochunk._run.transfers import on_host, wait
from snugfit_autochunk._search.streaming import Streamed

aten = torch.ops.aten


class StreamSlot:
    """The device's end of one streamed value. It is made just before the loop."""

    def __init__(
        self, outer: Builder, body: Writer, node: fx.Node, streamed: Streamed, extent: int, chunk: int
    ) -> None:
        self._outer, self._body, self._node, self._streamed = outer, body, node, streamed
        self._cutter, (whole, place, halo, is_read) = Cutter(body, extent), streamed
        if is_read:  # A region that is built alone, to be priced, has no earlier copy.
            there = outer.on_host[node] if node in outer.on_host else outer.placeholder(node.name, None)
        else:
            there = outer.to_host(node, on_host, "on host", whole.nbytes, whole.shape, whole.stride)
        self.on_host = there
        self._slot = outer.allocate(
            node, piece_of(whole, place, extent, chunk + sum(halo)), f"{node.name}_slot"
        )
        PlanInfo(self._slot).is_buffer = True
        arguments = there, self._slot, tuple(place), (extent, chunk, *halo)
        self._pieces = self._call(outer, pieces_from if is_read else pieces_to, arguments, "pieces")

    def read(self, span: Span) -> fx.Node:
        """The piece is copied out of its slot, so that the next can start to arrive."""
        self._in_body(wait)
        piece = self._body.call(self._node, aten.clone.default, self._view(span))
        self._in_body(copy_next)
        return self._cutter.joined(self._node, piece, self._streamed.place)

    def write(self, piece: fx.Node, span: Span) -> None:
        """`piece` is in blocks."""
        self._in_body(wait)
        self._body.call(self._node, aten.copy_.default, self._view(span), piece)
        self._in_body(copy_next)

    def close(self) -> None:
        self._call(self._outer, wait, (self._pieces, self._slot), "wait")

    def _view(self, span: Span) -> fx.Node:
        whole, place, *_ = self._streamed
        return self._cutter.view(self._node, self._body.input(self._slot), whole, place, span, span[0])

    def _in_body(self, function: Any) -> None:
        self._call(self._body, function, map(self._body.input, (self._pieces, self._slot)), function.__name__)

    def _call(self, writer: Writer, function: Any, arguments: Any, name: str) -> fx.Node:
        node = writer.add(self._node, function, arguments, {}, f"{self._node.name}_{name}")
        NodeInfo(node).writes = [1]
        NodeInfo(node).cost = Cost(seconds=self._outer.program.transfer_seconds * (function is not wait))
        return node
