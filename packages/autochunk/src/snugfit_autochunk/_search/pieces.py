"""The chunk sizes worth trying, and what one looped step costs at each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import fx

from snugfit.internal.layouts import dense_strides, memory_order
from snugfit.internal.operators import infer, instances, named_arguments, substitute
from snugfit.plugin import Along, GraphFacts, OpCall, Part, TensorMetadata
from snugfit_autochunk._search.flow import Flow, Passage, Trail
from snugfit_autochunk._search.program import Operand, Operation, Program
from snugfit_autochunk._search.streaming import Streamed

Vector = NDArray[np.float64]
"""One figure for each chunk size."""

MOST_TRIPS = 1 << 13
"""Of a loop, or of a loop and the one around it together. Past this, a call is too slow to be of use."""
_RATIO, _PROBE_RATIO = 1.3, 6
_VIEW_SECONDS = 1.5e-6


@lru_cache(maxsize=1 << 10)
def chunk_sizes(extent: int) -> NDArray[np.int64]:
    """From small to large. They do not depend on the budget, so a tighter one never picks a larger plan.

    A divisor of the extent has no short last piece, and a multiple of 8 keeps matrices aligned.
    """
    small = [d for d in range(1, math.isqrt(extent) + 1) if extent % d == 0]
    divisors = [d for each in small for d in (each, extent // each) if d < extent]
    sizes, target = {-(-extent // MOST_TRIPS)}, extent / 2
    while target >= max(extent / MOST_TRIPS, 1):
        nearest = min(divisors, key=lambda divisor: abs(math.log(divisor / target)))
        even = math.ceil(extent / math.ceil(extent / target))
        aligned = -(-even // 8) * 8 if even >= 32 else even
        sizes.add(nearest if abs(math.log(nearest / target)) < math.log(_RATIO) / 2 else aligned)
        target /= _RATIO
    return np.array(sorted(sizes))


@dataclass(frozen=True, slots=True)
class StepCosts:
    temporary: Vector
    seconds: Vector
    state_bytes: int


class StreamCosts(NamedTuple):
    nbytes: Vector
    trip_seconds: Vector
    link_seconds: Vector


class Pieces:
    def __init__(self, program: Program) -> None:
        self._program, self._facts = program, program.facts
        self._bytes: dict[tuple[int, ...], Vector] = {}
        self._costs: dict[tuple[Flow, int, int, bool], StepCosts | None] = {}
        self._probes: dict[tuple[Flow, int, int, bool], tuple[int, float]] = {}
        self._writes: dict[tuple[TensorMetadata, Along, int], Vector] = {}
        self._streams: dict[tuple[Streamed, int], StreamCosts] = {}

    def nbytes(self, value: TensorMetadata, place: Along, extent: int, halo: int) -> Vector:
        """The largest piece of `value`."""
        size = value.shape[place.dim] // place.outer
        key = (value.nbytes // size * (value.device == self._facts.device), size, place.inner, extent, halo)
        if key not in self._bytes:
            lengths = (_length(size, place.inner, extent, int(units) + halo) for units in chunk_sizes(extent))
            self._bytes[key] = np.array(
                [self._facts.rounded(key[0] * length) for length in lengths], dtype=float
            )
        return self._bytes[key]

    def write_seconds(self, value: TensorMetadata, place: Along, extent: int) -> Vector:
        if (value, place, extent) not in self._writes:
            sizes = chunk_sizes(extent)
            points = _probe_points(extent)
            pieces = (_piece(value, place, extent, units) for units in points)
            calls = (OpCall(torch.ops.aten.copy_.default, (piece, _dense(piece))) for piece in pieces)
            seconds = [self._facts.price(call).seconds + _VIEW_SECONDS for call in calls]
            self._writes[value, place, extent] = np.interp(sizes, points, seconds)
        return self._writes[value, place, extent]

    def streaming(self, streamed: Streamed, extent: int) -> StreamCosts:
        """A value that is read has a slot and a piece that is copied out of it. A result only has a slot."""
        if (streamed, extent) not in self._streams:
            whole, place, halo, is_read = streamed
            self._streams[streamed, extent] = StreamCosts(
                self.nbytes(whole, place, extent, sum(halo)) * (1 + is_read),
                self._program.transfer_seconds + self.write_seconds(whole, place, extent) * is_read,
                streamed.link_seconds(chunk_sizes(extent), self._facts.device),
            )
        return self._streams[streamed, extent]

    def costs(self, step: Operation, flow: Flow, extent: int, halo: int, sliced: bool) -> StepCosts | None:
        """`sliced`: its operands are slices of whole tensors, with gaps, not pieces made in the loop."""
        key = flow, extent, halo, sliced
        if key not in self._costs:
            # A window needs room, whatever the chunk. The longer probes serve every halo.
            least, *others = _probe_points(extent)
            least = min(least + halo, extent)
            points = [least, *(each for each in (*others, *[extent] * bool(halo)) if each > least)]
            try:
                found = [self._probe(step, flow, extent, units, sliced) for units in points]
            except (RuntimeError, ValueError, IndexError):
                self._costs[key] = None
                return None
            sizes, reduction = chunk_sizes(extent) + halo, flow.passage.axis.reduction
            temporary, seconds = (np.interp(sizes, points, column) for column in zip(*found, strict=True))
            state = sum(self._facts.rounded(meta.nbytes) for meta, _ in reduction.state) if reduction else 0
            self._costs[key] = StepCosts(temporary, seconds, state)
        return self._costs[key]

    def _probe(self, step: Operation, flow: Flow, extent: int, units: int, sliced: bool) -> tuple[int, float]:
        key = flow, extent, units, sliced
        if key not in self._probes:
            meter = _Meter(self._facts)
            operands = [
                self._operand(operand, trail, extent, units, sliced, meter)
                for operand, trail in zip(step.operands, flow.trails, strict=True)
            ]
            result = self._apply(step.node, flow.passage, operands, extent, units, meter)
            if reduction := flow.passage.axis.reduction:
                meter.keep_only(result)
                reduction.merge(meter, [meta for meta, _ in reduction.state], result)
            own = 0 if reduction else sum(meter.size(each) for each in instances(result, TensorMetadata))
            self._probes[key] = max(meter.peak - own, 0), meter.seconds
        return self._probes[key]

    def _operand(
        self, operand: Operand, trail: Trail | None, extent: int, units: int, sliced: bool, meter: _Meter
    ) -> TensorMetadata:
        whole: TensorMetadata = self._program.value(operand.node)
        if trail is None:
            return whole
        if sliced or not trail.reaches_storage:
            meter.seconds += _VIEW_SECONDS
            piece = _piece(whole, trail.places[0], extent, units)
            if all(place.outer > 1 for place in trail.places):
                piece = meter(torch.ops.aten.clone.default, piece)
            return piece
        piece = _dense(_piece(self._program.value(operand.storage), trail.places[-1], extent, units))
        for view, passage in zip(operand.levels[-2::-1], reversed(trail.views), strict=True):
            assert passage.output is not None
            piece = self._apply(view, passage, [piece], extent, units, meter)
            wanted = _piece(self._program.value(view), passage.output, extent, units)
            piece, meter.seconds = piece._replace(shape=wanted.shape), meter.seconds + _VIEW_SECONDS
        return piece

    def _apply(
        self,
        node: fx.Node,
        passage: Passage,
        operands: list[TensorMetadata],
        extent: int,
        units: int,
        meter: _Meter,
    ) -> Any:
        call, supply = self._facts.nodes[node].call, iter(operands)
        assert call is not None
        args, kwargs = substitute((call.args, call.kwargs), TensorMetadata, lambda _: next(supply))
        axis, use = passage.axis, passage.use
        if axis.apply is None:
            return meter(call.op, *args, **kwargs)
        # The last piece, where a causal operator is largest.
        length = use.outer * _length(axis.size // use.outer, use.inner, extent, units)
        halo = axis.halo if axis.reduction and axis.halo and sum(axis.halo) < length else (0, 0)
        part = Part(axis.size - length, axis.size, *halo)
        return axis.apply(meter, named_arguments(call.op, args, kwargs), part)


class _Meter:
    """An `emit` that runs on metadata, and takes all that it makes to stay alive."""

    def __init__(self, facts: GraphFacts) -> None:
        self._facts = facts
        self._live, self.peak, self.seconds = 0, 0, 0.0

    def size(self, value: TensorMetadata) -> int:
        return self._facts.rounded(value.nbytes) if value.device == self._facts.device else 0

    def keep_only(self, values: Any) -> None:
        self._live = sum(self.size(each) for each in instances(values, TensorMetadata))

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        call = OpCall(op, args, kwargs)
        found, cost = infer(call), self._facts.price(call)
        outputs = zip(instances(found.output, TensorMetadata), found.aliases, strict=True)
        self._live += sum(self.size(value) for value, alias in outputs if alias is None)
        self.peak = max(self.peak, self._live + cost.temporary_bytes)
        self.seconds += cost.seconds
        return found.output


@lru_cache(maxsize=1 << 10)
def _probe_points(extent: int) -> list[int]:
    sizes = chunk_sizes(extent).tolist()
    points = [sizes[-1]]
    for size in reversed(sizes):
        if size * _PROBE_RATIO <= points[-1] or (size == sizes[0] and size != points[-1]):
            points.append(size)
    return points[::-1]


def _length(size: int, inner: int, extent: int, units: int) -> int:
    return min(units * inner + max(size - extent * inner, 0), size)


def _piece(value: TensorMetadata, place: Along, extent: int, units: int) -> TensorMetadata:
    length = place.outer * _length(value.shape[place.dim] // place.outer, place.inner, extent, units)
    return value._replace(shape=(*value.shape[: place.dim], length, *value.shape[place.dim + 1 :]))


def _dense(value: TensorMetadata) -> TensorMetadata:
    return value._replace(stride=dense_strides(value.shape, memory_order(value)))
