"""Builds one region: its hoisted steps, its buffers, the loop's body, and the end of its reductions."""

from collections.abc import Callable, Mapping
from itertools import takewhile
from typing import Any, cast

import torch
from torch import fx

from snugfit.internal.graphs import NodeInfo
from snugfit.internal.layouts import dense_strides
from snugfit.internal.operators import named_arguments, substitute
from snugfit.internal.sizes import sizes_in
from snugfit.plugin import Cost, Part, TensorMetadata
from snugfit_autochunk._emit.builder import Builder, Writer
from snugfit_autochunk._emit.cutter import Cutter, Span, piece_of
from snugfit_autochunk._emit.index import Index
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._emit.streams import StreamSlot
from snugfit_autochunk._graphs import PlanInfo, label
from snugfit_autochunk._search.flow import Halo, Passage, Trail, added
from snugfit_autochunk._search.program import Operand
from snugfit_autochunk._search.region import Host, Region
from snugfit_autochunk._search.streaming import Streamed

aten = torch.ops.aten


def build_region(
    builder: Builder,
    region: Region,
    chunk: int,
    finish_loop: Callable[[Loop], Cost],
    streamed: Mapping[int, Streamed],
) -> fx.Node:
    """Returns the loop's node. `finish_loop` may improve the body, and returns the loop's `Cost`."""
    return _RegionBuilder(builder, region, chunk, streamed).build(finish_loop)


class _RegionBuilder:
    def __init__(
        self, builder: Builder, region: Region, chunk: int, streamed: Mapping[int, Streamed]
    ) -> None:
        self._streamed, self._slots = streamed, dict[int, StreamSlot]()
        self._outer, self._region, self._chunk = builder, region, chunk
        self._schedule, self._program = region.schedule, builder.program
        self._whole: dict[int, fx.Node] = {}
        self._pieces: dict[int, fx.Node] = {}
        self._read: dict[tuple[Any, ...], fx.Node] = {}
        self._afterwards: list[Callable[[], None]] = []
        self._body = Writer()
        self._cutter = Cutter(self._body, region.extent)
        self._start = Index({self._body.placeholder("start", 0): 1})
        self._stop = self._start + chunk
        if sizes_in((chunk, region.extent % chunk)) or region.extent % chunk:
            self._stop = self._body.arithmetic.apply(min, self._stop, region.extent, "stop")

    def build(self, finish_loop: Callable[[Loop], Cost]) -> fx.Node:
        region, schedule = self._region, self._schedule
        for at in range(region.start, region.end):
            if at not in region.looped:
                made = self._outer.run(schedule.steps[at], self._base(at))
                self._whole.update((value, made[schedule.nodes[value]]) for value in schedule.makes[at])
        for value, streamed in self._streamed.items():
            slot = StreamSlot(
                self._outer, self._body, schedule.nodes[value], streamed, region.extent, self._chunk
            )
            self._slots[value] = slot
            self._afterwards.append(slot.close)
        for at in sorted(region.looped):
            self._step(at)
        hosts = region.hosts()
        for value in region.results:
            self._write(value, hosts.get(value))
        self._body.graph.output(())
        loop = Loop(self._body.graph, region.extent, self._chunk, region.widest_halo, self._title())
        loop.streams, sources = list(self._streamed.values()), self._body.sources
        node = self._outer.add(schedule.steps[region.end - 1].node, loop, sources, {}, "loop")
        NodeInfo(node).cost = finish_loop(loop)
        NodeInfo(node).writes = [at for at, source in enumerate(sources) if PlanInfo(source).is_buffer]
        for source in sources:
            PlanInfo(source).is_buffer = False
        for action in self._afterwards:
            action()
        for value in sorted(self._whole):
            self._outer.latest[schedule.nodes[value]] = self._whole[value]
        self._outer.on_host.update((schedule.nodes[v], self._slots[v].on_host) for v in sorted(self._slots))
        return node

    def _title(self) -> str:
        modules = [NodeInfo(self._schedule.steps[at].node).module for at in sorted(self._region.looped)]
        levels = zip(*(module.split(".") for module in modules), strict=False)
        shared = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
        named = [module for module in modules if module]
        return shared or " to ".join(dict.fromkeys([*named[:1], *named[-1:]])) or "the top level"

    def _base(self, at: int) -> Callable[[fx.Node], fx.Node]:
        """Finds the whole tensors that step `at` reads: a storage may have been computed more than once."""
        values = {self._schedule.nodes[value]: value for value in self._schedule.reads[at]}
        return lambda node: self._whole.get(values.get(node, -1)) or self._outer.current(node)

    def _span(self, halo: Halo) -> Span:
        apply = self._body.arithmetic.apply
        start = apply(max, self._start - halo[0], 0, "first") if halo[0] else self._start
        return start, apply(min, self._stop + halo[1], self._region.extent, "last") if halo[1] else self._stop

    def _step(self, at: int) -> None:
        step, looped = self._schedule.steps[at], self._region.looped[at]
        operands = [
            self._operand(at, value, operand, trail, looped.reads_halo)
            for value, operand, trail in zip(
                self._schedule.reads[at], step.operands, looped.flow.trails, strict=True
            )
        ]
        result = self._apply(step.node, looped.flow.passage, operands, looped.reads_halo)
        if looped.flow.passage.axis.reduction is None:
            self._pieces.update(self._by_value(at, result))
        else:
            self._reduce(at, result)

    def _by_value(self, at: int, result: Any) -> dict[int, fx.Node]:
        made = self._schedule.makes[at]
        if not isinstance(result, tuple):
            return dict.fromkeys(made, result)
        return {value: result[cast(int, self._schedule.nodes[value].args[1])] for value in made}

    def _apply(self, node: fx.Node, passage: Passage, operands: list[fx.Node], halo: Halo) -> Any:
        supply = iter(operands)

        def local(each: fx.Node) -> fx.Node:
            is_tensor = isinstance(self._program.value(each), TensorMetadata)
            return (
                next(supply) if is_tensor else self._body.input(self._outer.view(each, self._outer.current))
            )

        args, kwargs = substitute((node.args, dict(node.kwargs)), fx.Node, local)
        axis, use, emit = passage.axis, passage.use, self._body.emitter(node)
        if axis.apply is None:
            return emit(node.target, *args, **kwargs)
        start, stop = self._cutter.elements(axis.size // use.outer, use.inner, self._span(halo))
        part = Part(start, stop) if use.outer == 1 else Part(0, (stop - start) * use.outer)
        if axis.reduction is not None and axis.halo is not None:
            own = self._cutter.elements(axis.size, use.inner, self._span((0, 0)))
            part = part._replace(before=own[0] - start, after=stop - own[1])
        return axis.apply(emit, named_arguments(node.target, args, kwargs), part)

    def _operand(self, at: int, value: int, operand: Operand, trail: Trail | None, halo: Halo) -> fx.Node:
        if trail is None:
            return self._body.input(self._outer.view(operand.node, self._base(at)))
        # A whole tensor is sliced as near to its reader as it can be without a copy.
        depth = len(trail.views)
        if not self._region.is_looped(value) and value not in self._slots:
            depth = min(range(depth + 1), key=lambda level: trail.places[level].outer > 1)
        return self._level(at, value, operand, trail, halo, 0, depth)

    def _level(
        self, at: int, value: int, operand: Operand, trail: Trail, halo: Halo, level: int, depth: int
    ) -> fx.Node:
        node, place = operand.levels[level], trail.places[level]
        key = (value, node, place, halo)
        if key in self._read:
            return self._read[key]
        if level < depth:
            held = added(halo, trail.views[level].halo)
            below = self._level(at, value, operand, trail, held, level + 1, depth)
            piece = self._cropped(
                node, self._apply(node, trail.views[level], [below], held), trail.views[level], held, halo
            )
        elif self._region.is_looped(value):
            maker = self._region.looped[self._schedule.born[value]]
            piece = self._cropped(node, self._pieces[value], maker.flow.passage, maker.reads_halo, halo)
        elif value in self._slots:
            held = self._streamed[value].halo
            if value not in self._pieces:
                self._pieces[value] = self._slots[value].read(self._span(held))
            piece, meta = self._pieces[value], self._program.value(node)
            if held != halo:
                piece = self._cutter.piece(node, piece, meta, place, self._span(halo), self._span(held)[0])
        else:
            whole = self._body.input(self._outer.view(node, self._base(at)))
            piece = self._cutter.piece(node, whole, self._program.value(node), place, self._span(halo))
        self._read[key] = piece
        return piece

    def _cropped(self, node: fx.Node, piece: fx.Node, passage: Passage, held: Halo, wanted: Halo) -> fx.Node:
        """A windowed operator's result may also be longer than its units, even with no halo."""
        if held == wanted and passage.axis.halo is None:
            return piece
        assert passage.output is not None
        whole = self._program.value(node)
        return self._cutter.piece(node, piece, whole, passage.output, self._span(wanted), self._span(held)[0])

    def _target(self, buffer: fx.Node) -> fx.Node:
        PlanInfo(buffer).is_buffer = True
        return self._body.input(buffer)

    def _write(self, value: int, host: Host | None) -> None:
        node, maker = self._schedule.nodes[value], self._region.looped[self._schedule.born[value]]
        whole, place, cutter = self._program.value(node), maker.flow.passage.output, self._cutter
        assert place is not None
        piece = self._cropped(node, self._pieces[value], maker.flow.passage, maker.reads_halo, (0, 0))
        piece, span = cutter.blocks(node, piece, place)[0], self._span((0, 0))
        if value in self._slots:
            self._slots[value].write(piece, span)
            return
        if host is None:
            buffer = self._outer.allocate(node, whole, f"{node.name}_all")
        else:
            buffer = self._outer.view(host.view, lambda base: self._hosting(base, host.value))
        self._whole[value] = buffer
        emit = self._body.emitter(node)
        if host is None or not host.lags:
            emit(aten.copy_.default, cutter.view(node, self._target(buffer), whole, place, span), piece)
            return
        waiting = self._outer.allocate(
            node, piece_of(whole, place, self._region.extent, self._chunk), f"{node.name}_waiting"
        )
        before = self._body.arithmetic.apply(max, self._start - self._chunk, 0, "previous"), self._start
        source = cutter.view(node, self._target(waiting), whole, place, before, before[0])
        emit(aten.copy_.default, cutter.view(node, self._target(buffer), whole, place, before), source)
        emit(
            aten.copy_.default,
            cutter.view(node, self._target(waiting), whole, place, span, self._start),
            piece,
        )

        def flush() -> None:
            extent = self._region.extent
            outside, last = Cutter(self._outer, extent), ((extent - 1) // self._chunk * self._chunk, extent)
            target = outside.view(node, buffer, whole, place, last)
            self._outer.emitter(node)(
                aten.copy_.default, target, outside.view(node, waiting, whole, place, last, last[0])
            )

        self._afterwards.append(flush)

    def _hosting(self, base: fx.Node, value: int) -> fx.Node:
        own = self._whole.get(value) if base is self._schedule.nodes[value] else None
        return own or self._outer.current(base)

    def _reduce(self, at: int, partial: Any) -> None:
        node = self._schedule.steps[at].node
        reduction, emit = self._region.looped[at].flow.passage.axis.reduction, self._outer.emitter(node)
        assert reduction is not None
        state = []
        for total, start in reduction.state:
            options = {"dtype": total.dtype, "device": total.device}
            state.append(
                self._outer.add(
                    node, aten.full.default, (list(total.shape), start), options, label(node, "total")
                )
            )
            NodeInfo(state[-1]).tensor_meta = total._replace(stride=dense_strides(total.shape))
        if reduction.initial_input is not None:
            initial = self._schedule.steps[at].operands[reduction.initial_input].node
            emit(aten.copy_.default, state[0], self._outer.view(initial, self._base(at)))
        reduction.merge(self._body.emitter(node), [self._target(total) for total in state], partial)

        def finish() -> None:
            for value, result in self._by_value(at, reduction.finish(emit, state)).items():
                whole = self._program.value(self._schedule.nodes[value])
                if whole.stride != dense_strides(whole.shape) and whole.numel > 1:
                    laid_out = self._outer.allocate(node, whole, node.name)
                    emit(aten.copy_.default, laid_out, result)
                    result = laid_out
                NodeInfo(result).tensor_meta = whole
                self._whole[value] = result

        self._afterwards.append(finish)
