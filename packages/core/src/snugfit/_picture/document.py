"""A picture as HTML, with no script and nothing to fetch. All text from a model goes through `escape`."""

import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import PurePath

from snugfit._picture.bars import bars_of, key, stacked
from snugfit._picture.chart import chart, host_chart
from snugfit._picture.contents import Bar, LoopSpan, PeakTensor, Picture, Placement, Section, Track
from snugfit._text.sizes import format_size
from snugfit._text.tables import format_seconds

_LOOPS_SHOWN = 12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_PAGE_STYLE = "body{margin:0;background:#fff}@media(prefers-color-scheme:dark){body{background:#14171c}}"
_KEYWORD = re.compile(r"^( *)(def|for|del|return|yield)\b")


def page(picture: Picture, title: str) -> str:
    """A whole page. It is ASCII, so it can be written in any encoding."""
    return _as_ascii(
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,">'
        f"<title>{escape(title)}</title><style>{_PAGE_STYLE}.snugfit{{margin:auto}}</style></head>"
        f"<body>{fragment(picture, title, show_code=True)}</body></html>\n"
    )


def fragment(picture: Picture, title: str, *, show_code: bool = False) -> str:
    """One element for another's page, such as a notebook. It has no ids, and its styles reach only itself."""
    parts = [*_header(picture, title), *_whole(picture), *_timelines(picture), *_tensors(picture)]
    return _element([*parts, *_code(picture, show_code)])


def layout_fragment(
    title: str, bars: Sequence[Bar], budget: int, placements: Sequence[Placement], notes: Sequence[str]
) -> str:
    """The same for an offload plan."""
    figures = [_figure(escape(each.label), each.nbytes, "", "plain") for each in bars]
    figures.insert(1, _figure("device budget", budget, "", "budget"))
    header = [_title(title), '<div class="sf-quiet">Predicted peaks.</div><div class="sf-figures">', *figures]
    return _element([*header, "</div>", *stacked(bars, budget), *_placements(placements), *_notes(notes)])


def sections_fragment(sections: Sequence[Section], footnotes: Sequence[str]) -> str:
    """The same for a report."""
    parts = []
    for each in sections:
        parts += [_title(each.title), '<div class="sf-figures">']
        parts += [_figure("measured peak", each.peak_bytes, "", "fitted")]
        parts += [_figure("budget", each.budget_bytes, "", "budget")] * (each.budget_bytes is not None)
        parts += ["</div>", *(f'<div class="sf-line">{escape(line)}</div>' for line in each.sentences)]
    return _element([*parts, *_notes(footnotes)])


def _element(parts: Iterable[str]) -> str:
    # The other two classes stop a notebook from typesetting a name with dollar signs as mathematics.
    return _as_ascii(
        f'<div class="snugfit tex2jax_ignore mathjax_ignore"><style>{_style()}</style>{"".join(parts)}</div>'
    )


@cache
def _style() -> str:
    return files("snugfit._picture").joinpath("style.css").read_text("utf-8")


def _as_ascii(markup: str) -> str:
    return markup.encode("ascii", "xmlcharrefreplace").decode()


def _heading(text: str, aside: str = "") -> str:
    return f'<div class="sf-heading" role="heading" aria-level="2">{text} <span>{aside}</span></div>'


def _title(text: str) -> str:
    return f'<div class="sf-title" role="heading" aria-level="1">{escape(text)}</div>'


def _notes(notes: Iterable[str]) -> Iterator[str]:
    return (f'<div class="sf-note">{escape(note)}</div>' for note in notes)


def _header(picture: Picture, title: str) -> Iterator[str]:
    eager, fitted, budget = picture.eager, picture.fitted, picture.budget_bytes
    what = "one call" if eager.forward_seconds is None else "a forward and a backward pass"
    yield _title(title)
    yield (
        f'<div class="sf-quiet">Predicted for {what} on {escape(picture.device)}. '
        "These peaks leave out weights and inputs.</div>"
    )
    yield '<div class="sf-figures">'
    yield _figure("eager peak", eager.peak_bytes, format_seconds(eager.seconds), "eager")
    if fitted is not None:
        ratio = eager.peak_bytes / max(fitted.peak_bytes, 1)
        share = f"{ratio:,.1f}× smaller, " if ratio > 1.05 else ""
        yield _figure("fitted peak", fitted.peak_bytes, share + format_seconds(fitted.seconds), "fitted")
    if budget is not None:
        spare = budget - (fitted or eager).peak_bytes
        detail = f"{format_size(abs(spare))} {'short' if spare < 0 else 'to spare'}"
        yield _figure("budget", budget, detail, "budget")
    yield from (_figure(escape(label), size, "", "plain") for label, size in picture.figures)
    yield "</div>"
    yield from _notes(picture.notes)


def _figure(label: str, size: int | None, detail: str, kind: str) -> str:
    value = "unknown" if size is None else format_size(size)
    return (
        f'<div class="sf-figure sf-{kind}"><div class="sf-key">{label}</div>'
        f'<div class="sf-value">{value}</div><div class="sf-quiet">{detail}</div></div>'
    )


def _whole(picture: Picture) -> Iterator[str]:
    bars, budget = bars_of(picture), picture.device_budget_bytes
    if any(each.nbytes for each in bars):
        has_state = any("optimizer" in name for each in bars for name, size in each.parts if size)
        is_step = picture.eager.forward_seconds is not None
        aside = "at its peak" + ", without any optimizer state" * (is_step and not has_state)
        yield _heading(
            "The whole device",
            aside + (f"; the dashes mark the {format_size(budget)} available" if budget else ""),
        )
        yield from stacked(bars, budget)
    yield from _placements(picture.placements)


def _placements(placements: Sequence[Placement]) -> Iterator[str]:
    if not placements:
        return
    most = max(1, *(size for each in placements for size in (each.device_bytes, each.host_bytes)))
    yield _heading("What lives where", "the most of each")
    yield '<div role="table"><div class="sf-place sf-quiet" role="row">'
    yield from (f'<div role="columnheader">{side}</div>' for side in ("", "device", "host"))
    yield "</div>"
    for each in placements:
        yield f'<div class="sf-place" role="row"><div role="rowheader">{escape(each.name)}</div>'
        yield from (
            f'<div role="cell">{_size(size, most)}</div>' for size in (each.device_bytes, each.host_bytes)
        )
        yield "</div>"
    yield "</div>"


def _size(size: int, most: int) -> str:
    bar = f'<div style="width:{size / most:.1%}"></div>' * bool(size)
    return f'<div class="sf-size">{format_size(size)}<div class="sf-bar">{bar}</div></div>'


def _timelines(picture: Picture) -> Iterator[str]:
    fitted = picture.fitted
    drawn = {"eager": picture.eager} | ({"fitted": fitted} if fitted and fitted.columns else {})
    yield _heading("Memory over time", "with eager's modules below" if picture.modules else "")
    yield chart(drawn, picture.budget_bytes, strip=picture.modules)
    if len(drawn) == 1:
        yield _legend(picture.eager, "eager")
    if fitted is not None:
        yield from _plan(picture, fitted)


def _legend(track: Track, kind: str) -> str:
    share = sum(track.recomputed) / max(len(track.recomputed), 1)
    keys = [key("gradients", "new gradients")] * bool(track.gradients)
    keys += [key("again", f"recomputation, {share:.0f}% of the time")] * bool(track.recomputed)
    return f'<div class="sf-keys sf-legend">{key(kind, "activations")}{"".join(keys)}</div>' * bool(keys)


def _plan(picture: Picture, fitted: Track) -> Iterator[str]:
    if not fitted.columns:
        yield '<div class="sf-note">The plugin that made this plan gives its peak, but no timeline.</div>'
        return
    count = len(picture.regions)
    loops = f"{count} chunked region{'s' * (count > 1)}, numbered" if count else "nothing is chunked"
    yield _heading("The plan, enlarged", loops)
    yield chart({"fitted": fitted}, picture.budget_bytes, strip=picture.regions, small=True)
    yield _legend(fitted, "fitted")
    rows = [_region(number, region) for number, region in enumerate(picture.regions, start=1)]
    yield f'<div class="sf-loops" role="list">{"".join(rows[:_LOOPS_SHOWN])}</div>'
    if rest := rows[_LOOPS_SHOWN:]:
        yield (
            f"<details><summary>{len(rest)} more</summary>"
            f'<div class="sf-loops" role="list">{"".join(rest)}</div></details>'
        )
    if fitted.host:
        yield _heading("Activations on the host", f"up to {format_size(max(fitted.host))}")
        yield host_chart(fitted)


def _region(number: int, region: LoopSpan) -> str:
    return (
        f'<div class="sf-region" role="listitem"><span class="sf-number">{number}</span>'
        f'<div><span class="sf-name">{escape(region.name)}</span> '
        f'<span class="sf-quiet">{region.chunk:,} of {region.extent:,} at a time</span></div></div>'
    )


def _tensors(picture: Picture) -> Iterator[str]:
    peak = picture.eager.peak_bytes
    held = [*picture.alike, *([(picture.temporaries, 1)] if picture.temporaries else [])]
    held.sort(key=lambda group: -group[0].nbytes * group[1])
    yield _heading("What eager holds at its peak", "" if held else "nothing")
    yield '<div role="list">'
    yield from (_tensor(tensor, count, peak) for tensor, count in held)
    if held and (rest := peak - sum(tensor.nbytes * count for tensor, count in held)) > 0:
        yield _row(rest, peak, '<span class="sf-quiet">all the rest</span>', "")
    yield "</div>"


def _tensor(tensor: PeakTensor, count: int, peak: int) -> str:
    form = f"{tensor.dtype}{list(tensor.shape)}" if tensor.dtype else "an operator's temporaries"
    module = tensor.module or "the top level"
    what = (
        f'<div class="sf-name">{f"{count} × " * (count > 1)}{escape(form)}</div>'
        f'<div class="sf-quiet" title="{escape(tensor.name)}">{"one " * (count > 1)}in {escape(module)}</div>'
    )
    filename, _, number = tensor.source.rpartition(":")
    line = linecache.getline(filename, int(number)).strip() if number.isdecimal() else ""
    where = (
        f'<div class="sf-name">{escape(line or tensor.name)}</div>'
        f'<div class="sf-quiet" title="{escape(tensor.source)}">{escape(PurePath(tensor.source).name)}</div>'
    )
    return _row(tensor.nbytes * count, peak, what, where)


def _row(size: int, peak: int, what: str, where: str) -> str:
    return (
        f'<div class="sf-tensor" role="listitem">{_size(size, peak)}<div>{what}</div><div>{where}</div></div>'
    )


def _code(picture: Picture, is_open: bool) -> Iterator[str]:
    if picture.fitted is None or picture.code is None:
        return
    lines = picture.code.split("\n")
    marked = "\n".join(map(_highlighted, lines))
    yield (
        f'<details{" open" * is_open}><summary class="sf-heading">Generated code '
        f"<span>{len(picture.code.splitlines()):,} lines</span></summary>"
        f'<pre class="sf-code" tabindex="0">\n{marked}</pre></details>'
    )


def _highlighted(line: str) -> str:
    if line.lstrip().startswith("#"):
        return f'<span class="sf-comment">{escape(line)}</span>'
    return _KEYWORD.sub(r"\1<b>\2</b>", escape(line))
