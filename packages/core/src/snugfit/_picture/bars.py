"""All that is on the device at the peak, and on the host, as stacked bars."""

from collections.abc import Iterator, Sequence
from html import escape

from snugfit._picture.contents import Bar, Picture, Track
from snugfit._text.sizes import format_size

# A part takes the colour of the first of these words in its name.
_TONES = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer state": "optimizer",
    "activations": "activations",
    "call": "activations",
}
_FIGURES = {"weights": "weights", "parameters": "weights", "optimizer state": "optimizer state"}


def bars_of(picture: Picture) -> Sequence[Bar]:
    if picture.bars:
        return picture.bars
    state = dict(picture.state)
    state |= {_FIGURES[label]: size for label, size in picture.figures if state and label in _FIGURES}
    bars = [_beside("eager", state, picture.eager)] if state else []
    if rows := picture.placements:
        bars += [Bar("fitted", tuple((each.name, each.device_bytes) for each in rows))]
        bars += [Bar("on the host", tuple((each.name, each.host_bytes) for each in rows), is_host=True)]
    elif state and picture.fitted is not None:
        bars += [_beside("fitted", state, picture.fitted)]
    return bars


def _beside(label: str, state: dict[str, int], call: Track) -> Bar:
    gradients = state.get("gradients", 0) + call.peak_gradient_bytes
    parts = {"weights": 0, "gradients": 0, "optimizer state": 0} | state | {"gradients": gradients}
    return Bar(label, (*parts.items(), ("activations", call.peak_bytes - call.peak_gradient_bytes)))


def stacked(bars: Sequence[Bar], capacity: int | None) -> Iterator[str]:
    """All have one scale. `capacity` is marked on those of the device."""
    bars = [each for each in bars if each.nbytes]
    most = max([1, *(each.nbytes for each in bars)])
    most = max(most, capacity or 0)
    for bar in bars:
        parts = [(_tone(name), escape(name), size) for name, size in bar.parts if size]
        blocks = "".join(
            f'<div class="sf-{tone}" style="width:{size / most:.2%}" title="{name}"></div>'
            for tone, name, size in parts
        )
        if capacity and not bar.is_host:
            blocks += f'<span style="left:{capacity / most:.2%}" title="budget"></span>'
        keys = "".join(key(tone, f"{name} {format_size(size)}") for tone, name, size in parts)
        yield (
            f'<div class="sf-whole"><div>{escape(bar.label)} <b>{format_size(bar.nbytes)}</b></div>'
            f'<div class="sf-stack">{blocks}</div><div class="sf-keys">{keys}</div></div>'
        )


def key(tone: str, text: str) -> str:
    return f'<span class="sf-key sf-{tone}">{text}</span>'


def _tone(name: str) -> str:
    found = (word for word in _TONES if word in name)
    return _TONES.get(min(found, key=name.index, default=""), "other")
