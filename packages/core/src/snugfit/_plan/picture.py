"""Takes a picture's data from a trace and its plan."""

from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from snugfit._graph.facts import GraphFacts
from snugfit._graph.fitted import FittedGraph
from snugfit._graph.nodes import NodeInfo
from snugfit._memory.timeline import Memory, Timeline, Use
from snugfit._operators.values import TensorMetadata
from snugfit._picture.contents import LoopSpan, PeakTensor, Picture, Placement, Span, Track, averaged, thinned
from snugfit._plan.traces import Trace

_MOST_TENSORS, _MOST_GROUPS, _MOST_MODULES = 10, 8, 140


def picture_of(trace: Trace, fitted: FittedGraph | None = None) -> Picture:
    facts = trace.facts.step.eager if trace.facts.step else trace.facts
    held, eager = _held(facts), trace.timeline()
    picture = Picture(
        device=str(trace.device),
        eager=_track(eager),
        tensors=tuple(held[:_MOST_TENSORS]),
        alike=_grouped(held),
        temporaries=_temporaries(facts),
        modules=_modules(facts, _stretch(eager)),
        state=() if trace.capture.gap else _state(trace),
    )
    if fitted is None:
        return picture
    own = fitted.account if isinstance(fitted.account, Timeline) else Timeline.of_plan(fitted)
    track, stretch = _track(trace.around(own)), _stretch(own)
    regions = (
        LoopSpan(
            loop.module,
            loop.start_seconds * stretch,
            loop.seconds * stretch,
            loop.extent,
            loop.chunk,
            loop.peak_bytes,
        )
        for loop in fitted.loops
        if loop.start_seconds is not None
    )
    return replace(
        picture,
        fitted=track if fitted.timeline else replace(track, columns=()),
        regions=tuple(regions),
        placements=_placements(trace, track, fitted.host_bytes) if fitted.host_bytes else (),
    )


def _state(trace: Trace) -> tuple[tuple[str, int], ...]:
    """Of the tensors that the call reads. Buffers count as weights."""
    sizes = dict.fromkeys(("weights", "gradients", "inputs"), 0)
    for each in trace.inputs:
        if isinstance(value := each.tensor_meta, TensorMetadata) and value.device == trace.device:
            sizes["weights" if each.state or each.is_parameter else "inputs"] += int(value.nbytes)
            sizes["gradients"] += int(value.nbytes) * each.has_gradient
    return tuple(sizes.items())


def _placements(trace: Trace, call: Track, host_bytes: int) -> tuple[Placement, ...]:
    state = (Placement(name, size) for name, size in _state(trace) if size)
    return *state, Placement("the call", call.peak_bytes, host_bytes)


def _stretch(timeline: Timeline) -> float:
    """A picture spreads the waiting for Python evenly."""
    return timeline.wall_seconds / seconds if (seconds := timeline.seconds) else 1.0


def _track(timeline: Timeline) -> Track:
    steps = timeline.steps()
    seconds = [each for each, _ in steps]

    def columns(sizes: Sequence[int]) -> tuple[int, ...]:
        return thinned(list(zip(seconds, sizes, strict=True))) if any(sizes) else ()

    shares = [task.recomputed_share for task in timeline.tasks]
    return Track(
        timeline.peak_bytes(),
        timeline.wall_seconds,
        thinned(steps),
        timeline.forward_seconds and timeline.forward_seconds * _stretch(timeline),
        timeline.kept_bytes,
        gradients=columns(timeline.totals(Use.GRADIENTS)),
        host=columns(timeline.totals(memory=Memory.HOST)),
        recomputed=averaged(list(zip(seconds, shares, strict=True))) if any(shares) else (),
        peak_gradient_bytes=timeline.at_peak(Use.GRADIENTS),
    )


def _held(facts: GraphFacts) -> list[PeakTensor]:
    tensors = (
        _described(node, size, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        for node in facts.at_peak
        if (size := facts.nodes[node].allocated_bytes)
        and isinstance(value := facts.nodes[node].value, TensorMetadata)
    )
    return sorted(tensors, key=lambda each: -each.nbytes)


def _grouped(tensors: Sequence[PeakTensor]) -> tuple[tuple[PeakTensor, int], ...]:
    """In training each layer keeps the same tensors, and no single one says much."""
    groups: dict[object, list[PeakTensor]] = {}
    for each in tensors:
        groups.setdefault((each.source or each.name, each.dtype, each.shape, each.nbytes), []).append(each)
    largest = sorted(groups.values(), key=lambda group: -group[0].nbytes * len(group))
    return tuple((group[0], len(group)) for group in largest[:_MOST_GROUPS])


def _temporaries(facts: GraphFacts) -> PeakTensor | None:
    size = facts.peak_bytes - sum(facts.nodes[node].allocated_bytes for node in facts.at_peak)
    return _described(facts.at_peak[0], size, "", ()) if facts.at_peak and size > 0 else None


def _described(node: fx.Node, size: int, dtype: str, shape: tuple[int, ...]) -> PeakTensor:
    module, source = NodeInfo(node).module or "", NodeInfo(node).source or ""
    return PeakTensor(size, node.name, dtype, shape, module, source)


def _modules(facts: GraphFacts, stretch: float) -> tuple[Span, ...]:
    """The model's parts at the shallowest depth where none takes most of the time, if they are few enough."""
    runs: list[tuple[list[str], float, float]] = []
    now = 0.0
    for node, known in facts.nodes.items():
        if (seconds := known.cost.seconds * stretch) and (module := NodeInfo(node).module):
            runs.append((module.split("."), now, now + seconds))
        now += seconds
    chosen: list[tuple[list[str], float, float]] = []
    for depth in range(1, max((len(path) for path, _, _ in runs), default=0) + 1):
        merged: list[tuple[list[str], float, float]] = []
        for path, start, end in runs:
            joins = merged and merged[-1][0] == path[:depth]
            merged.append((path[:depth], merged.pop()[1] if joins else start, end))
        if len(merged) > _MOST_MODULES:
            break
        chosen = merged
        if max(end - start for _, start, end in merged) < now / 2:
            break
    return tuple(Span(".".join(path), start, end - start) for path, start, end in chosen)
