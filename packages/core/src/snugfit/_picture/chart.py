"""A timeline as inline SVG. Shapes stretch with the page, but text keeps its size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import groupby

from snugfit._picture.contents import LoopSpan, Span, Track
from snugfit._text.sizes import format_size
from snugfit._text.tables import format_seconds

# Room above the highest mark, for its label.
_HEADROOM = 1.16
# A budget further above the peak than this is off the scale: drawing it would flatten the timeline.
_FURTHEST_BUDGET = 4


def chart(
    timelines: Mapping[str, Track], budget: int | None, *, strip: Sequence[Span] = (), small: bool = False
) -> str:
    """Draws `timelines` over each other, in the classes that are their keys. `strip` runs under the first."""
    peak = max(each.peak_bytes for each in timelines.values())
    if budget is not None and budget > _FURTHEST_BUDGET * peak:
        budget = None
    top = max(peak, budget or 0, 1) * _HEADROOM
    # A call of views alone takes no time.
    length = max(each.seconds for each in timelines.values())
    regions = [each for each in strip if isinstance(each, LoopSpan)]
    first = next(iter(timelines.values()))
    marks = [
        *_grid(top, 3 if small else 5),
        *(_area(kind, x.columns, top, x.seconds / length if length else 1) for kind, x in timelines.items()),
        *(_band(each, top, length) for each in regions if length),
        _area("gradients", first.gradients, top) * (len(timelines) == 1),
        *_turn(first, length, "eager's " * (len(timelines) > 1)),
        *_budget(budget, top),
        *_peak_marks(timelines, top, length, labelled=not small),
    ]
    height = 130 if small else 250
    summary = ", ".join(f"{kind} peaks at {format_size(each.peak_bytes)}" for kind, each in timelines.items())
    return (
        f'<div class="sf-chart"><svg class="sf-plot" width="100%" height="{height}" role="img" '
        f'aria-label="Memory over time: {summary}">{"".join(marks)}</svg>'
        f"{_strip(strip, length)}{_recomputed(first.recomputed)}{_time_axis(length)}</div>"
    )


def host_chart(timeline: Track) -> str:
    top = max(timeline.host) * _HEADROOM
    return (
        '<div class="sf-chart"><svg class="sf-plot" width="100%" height="70" role="img" '
        f'aria-label="Activations on the host: up to {format_size(max(timeline.host))}">'
        f"{''.join(_grid(top, 2))}{_area('host', timeline.host, top)}</svg>"
        f"{_time_axis(timeline.seconds)}</div>"
    )


def _recomputed(percentages: Sequence[int]) -> str:
    area = _area("again", percentages, 100)
    return area and f'<svg class="sf-lane" width="100%" role="img" aria-label="Recomputation">{area}</svg>'


def _percent(share: float) -> str:
    return f"{100 * share:.2f}%"


def _ticks(top: float, most: int) -> list[float]:
    """Round numbers from 0 up to `top`, with no more than `most` steps."""
    power = 10.0 ** math.floor(math.log10(top / most))
    step = next(power * each for each in (1, 2, 5, 10) if top / (power * each) < most + 1)
    return [step * at for at in range(int(top / step) + 1)]


def _grid(top: float, most: int) -> Iterator[str]:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = sum(top >= 2 * 1024**n for n in range(1, len(units)))
    for tick in _ticks(max(top / 1024**power, most), most):
        if (share := tick * 1024**power / top) <= 1:
            y, label = _percent(1 - share), f"{tick:g} {units[power]}" if tick else "0"
            yield f'<line class="sf-grid" x2="100%" y1="{y}" y2="{y}"/>'
            yield f'<text class="sf-tick" x="-8" y="{y}" dy="4" text-anchor="end">{label}</text>'


def _area(kind: str, columns: Sequence[int], top: float, width: float = 1) -> str:
    if not columns:
        return ""
    steps, x = [], 0
    for height, run in groupby(round(1000 * (1 - size / top), 1) for size in columns):
        x += len(list(run))
        steps.append(f"V{height:g}H{x}")
    return (
        f'<svg width="{_percent(width)}" height="100%" viewBox="0 0 {x} 1000" preserveAspectRatio="none">'
        f'<path class="sf-area sf-{kind}" d="M0 1000{"".join(steps)}V1000"/></svg>'
    )


def _band(region: LoopSpan, top: float, length: float) -> str:
    height = region.peak_bytes / top
    return (
        f'<rect class="sf-band" x="{_percent(region.start_seconds / length)}" y="{_percent(1 - height)}" '
        f'width="{_percent(region.seconds / length)}" height="{_percent(height)}">'
        f"<title>{_tip(region)}</title></rect>"
    )


def _tip(span: Span) -> str:
    pieces = f", {span.chunk:,} of {span.extent:,} at a time" if isinstance(span, LoopSpan) else ""
    return f"{escape(span.name)}{pieces}: {format_seconds(span.seconds)}"


def _turn(timeline: Track, length: float, whose: str) -> Iterator[str]:
    if timeline.forward_seconds is not None and length:
        share = timeline.forward_seconds / length
        x, side = _percent(share), 'dx="6"' if share < 0.45 else 'dx="-6" text-anchor="end"'
        yield f'<line class="sf-turn" x1="{x}" x2="{x}" y1="-16" y2="100%"/>'
        kept = (
            ""
            if timeline.kept_bytes is None
            else f"<tspan>, {format_size(timeline.kept_bytes)} saved</tspan>"
        )
        yield f'<text class="sf-tick sf-when" x="{x}" y="-6" {side}>{whose}backward() starts{kept}</text>'


def _budget(budget: int | None, top: float) -> Iterator[str]:
    if budget is not None:
        y = _percent(1 - budget / top)
        yield f'<line class="sf-limit" x2="100%" y1="{y}" y2="{y}"/>'
        yield (
            f'<text class="sf-label sf-budget" x="100%" y="{y}" dx="-4" dy="-6" text-anchor="end">'
            f"budget {format_size(budget)}</text>"
        )


def _peak_marks(timelines: Mapping[str, Track], top: float, length: float, labelled: bool) -> Iterator[str]:
    """A later timeline's peak lies by the budget's label, so only the first gets one."""
    for at, (kind, timeline) in enumerate(timelines.items()):
        if not timeline.columns:
            continue
        share = (timeline.columns.index(max(timeline.columns)) + 0.5) / len(timeline.columns)
        share *= timeline.seconds / length if length else 1
        x, y = _percent(share), _percent(1 - timeline.peak_bytes / top)
        yield f'<circle class="sf-dot sf-{kind}" cx="{x}" cy="{y}" r="4"/>'
        if labelled and at == 0:
            anchor = "start" if share < 0.15 else "end" if share > 0.6 else "middle"
            yield (
                f'<text class="sf-label sf-{kind}" x="{x}" y="{y}" dy="-10" text-anchor="{anchor}">'
                f"peak {format_size(timeline.peak_bytes)}</text>"
            )


def _strip(spans: Sequence[Span], length: float) -> str:
    """Loops show their number in the list, and modules the end of their path."""
    if not spans or not length:
        return ""
    cells = []
    for number, span in enumerate(spans, start=1):
        is_loop = isinstance(span, LoopSpan)
        place = f"left:{_percent(span.start_seconds / length)};width:{_percent(span.seconds / length)}"
        label = str(number) if is_loop else escape(_short(span.name))
        kind = "sf-cell" + " sf-loop" * is_loop + " sf-word" * (not is_loop and len(label) > 2)
        cells.append(f'<div class="{kind}" style="{place}" title="{_tip(span)}"><span>{label}</span></div>')
    return f'<div class="sf-strip">{"".join(cells)}</div>'


def _short(path: str) -> str:
    parts = path.split(".")
    return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])


def _time_axis(length: float) -> str:
    if not length:
        return ""
    labels = (
        f'<text class="sf-tick" x="{_percent(tick / length)}" y="14" '
        f'text-anchor="{"start" if not tick else "end" if tick > 0.93 * length else "middle"}">'
        f"{format_seconds(tick) if tick else 0}</text>"
        for tick in _ticks(length, 5)
    )
    return f'<svg width="100%" height="20" aria-hidden="true">{"".join(labels)}</svg>'
