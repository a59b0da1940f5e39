"""What a picture shows. It is numbers and text only, so it keeps no graph or tensor alive."""

from collections.abc import Sequence
from dataclasses import dataclass

from snugfit._text.sizes import format_size
from snugfit._text.tables import table

# A little under one for each pixel of the widest chart.
COLUMNS = 800


@dataclass(frozen=True)
class PeakTensor:
    nbytes: int
    name: str
    dtype: str
    """Such as "bfloat16"."""
    shape: tuple[int, ...]
    module: str
    """The path of the module that made it; "" at the top level."""
    source: str
    """File and line; "" if not known."""


@dataclass(frozen=True)
class Span:
    """A module's or a loop's stretch of a timeline."""

    name: str
    start_seconds: float
    seconds: float


@dataclass(frozen=True)
class LoopSpan(Span):
    """A loop that takes `chunk` of `extent` on each trip."""

    extent: int
    chunk: int
    peak_bytes: int


@dataclass(frozen=True)
class Track:
    peak_bytes: int
    seconds: float
    columns: tuple[int, ...]
    """The most bytes in use during each equal share of `seconds`. Empty if only the peak is known."""
    forward_seconds: float | None = None
    """In a training step: when the call returns, and `backward()` starts."""
    kept_bytes: int | None = None
    """The activations that are on the device then."""
    gradients: tuple[int, ...] = ()
    """As `columns`, for the new gradients among them. Empty if there are none, as are the next two."""
    host: tuple[int, ...] = ()
    """The same for the activations on the host."""
    recomputed: tuple[int, ...] = ()
    """The percentage of each column's time that is recomputation."""
    peak_gradient_bytes: int = 0


@dataclass(frozen=True)
class Placement:
    """The most that one kind of tensor takes on each side."""

    name: str
    device_bytes: int
    host_bytes: int = 0


@dataclass(frozen=True)
class Bar:
    """All that the device, or the host, holds when it is fullest."""

    label: str
    parts: tuple[tuple[str, int], ...]
    is_host: bool = False

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self.parts)


@dataclass(frozen=True, kw_only=True)
class Picture:
    device: str
    eager: Track
    tensors: tuple[PeakTensor, ...]
    """The largest tensors at eager's peak, largest first."""
    alike: tuple[tuple[PeakTensor, int], ...] = ()
    """The same peak by source line and shape: for the largest groups, one tensor and how many."""
    temporaries: PeakTensor | None = None
    """What the operator that runs at that peak holds besides. It has no dtype or shape."""
    modules: tuple[Span, ...] = ()
    """Which part of the model runs when, in `eager`."""
    fitted: Track | None = None
    """None for an estimate, and where the model runs as it is."""
    regions: tuple[LoopSpan, ...] = ()
    budget_bytes: int | None = None
    code: str | None = None
    """None for an estimate."""
    figures: tuple[tuple[str, int], ...] = ()
    """More sizes to show, each with its label. The weights and the optimizer state also count in `state`."""
    notes: tuple[str, ...] = ()
    placements: tuple[Placement, ...] = ()
    """What lives where. Empty for a call that is alone on its device, and keeps nothing on the host."""
    state: tuple[tuple[str, int], ...] = ()
    """What is on the device beside the call. Empty if that is not known."""
    bars: tuple[Bar, ...] = ()
    """Given for a model that has a whole device. Otherwise they follow from `state` and `placements`."""
    device_budget_bytes: int | None = None


@dataclass(frozen=True)
class Section:
    """What a report says of one fitted model."""

    title: str
    sentences: Sequence[str]
    peak_bytes: int | None
    """Measured."""
    budget_bytes: int | None


def placement_table(placements: Sequence[Placement]) -> list[str]:
    rows = [(each.name, format_size(each.device_bytes), format_size(each.host_bytes)) for each in placements]
    return table([("", "device", "host"), *rows], "<>>")


def thinned(steps: Sequence[tuple[float, int]]) -> tuple[int, ...]:
    """`steps` of (seconds, bytes) as columns. Each is the highest step that touches it, so peaks stay."""
    if not steps:
        return ()
    total = sum(seconds for seconds, _ in steps)
    columns, start = [0] * COLUMNS, 0.0
    for seconds, size in steps:
        end = start + (seconds / total if total else 1 / len(steps)) * COLUMNS
        first = min(int(start), COLUMNS - 1)
        for at in range(first, min(int(end), COLUMNS - 1) + 1):
            if size > columns[at]:
                columns[at] = size
        start = end
    return tuple(columns)


def averaged(steps: Sequence[tuple[float, float]]) -> tuple[int, ...]:
    """`steps` of (seconds, share) as columns, each with its mean share in percent."""
    total = sum(seconds for seconds, _ in steps)
    columns, start = [0.0] * COLUMNS, 0.0
    for seconds, share in steps if total else ():
        end = start + seconds / total * COLUMNS
        for at in range(int(start), min(int(end), COLUMNS - 1) + 1) if share else ():
            columns[at] += share * (min(end, at + 1) - max(start, at))
        start = end
    return tuple(round(100 * each) for each in columns)
