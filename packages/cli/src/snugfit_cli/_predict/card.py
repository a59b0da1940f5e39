"""Divides a card between a model's state and its activations, as `fit` with a `device_budget` would."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit_cli._analysis.search import on_grid
from snugfit_cli._predict.calls import CallCosts, CallForecast
from snugfit_cli._predict.growth import Growth, Least
from snugfit_cli._predict.state import StateSizes

_DIVISIONS = 24
# State leaves the device only for a step that is faster by this share.
_WORTHWHILE = 0.95


class Allowance(NamedTuple):
    device_bytes: int
    host_bytes: int


@dataclass(frozen=True)
class Component:
    """A model, or one of a pipeline's."""

    state: StateSizes
    costs: CallCosts
    growth: Growth
    calls: int = 1
    is_plannable: bool = True


@dataclass(frozen=True)
class Layout:
    call: CallForecast
    state_device_bytes: int
    state_host_bytes: int
    outside_bytes: int
    seconds: float
    is_resident: bool

    @property
    def device_bytes(self) -> int:
        return self.call.device_bytes + self.state_device_bytes + self.outside_bytes

    @property
    def host_bytes(self) -> int:
        return self.call.host_bytes + self.state_host_bytes


def layout_of(parts: Sequence[Component], length: int, limits: Allowance, traced_at: int) -> Layout | None:
    """The fastest, or None. Its time holds only where `length` is the one that the parts were `traced_at`."""
    if not parts[1:]:
        return _alone(parts[0], length, limits, traced_at)
    weights = [each.state.resident_bytes for each in parts]
    for beside in ([sum(weights) - each for each in weights], [0] * len(parts)):
        rooms = (Allowance(limits.device_bytes - each, limits.host_bytes) for each in beside)
        found = [_alone(part, length, room, traced_at) for part, room in zip(parts, rooms, strict=True)]
        layouts = [each for each in found if each is not None and (each.is_resident or not any(beside))]
        if len(layouts) < len(parts):
            continue
        seconds = sum(part.calls * each.seconds for part, each in zip(parts, layouts, strict=True))
        at = max(range(len(parts)), key=lambda at: layouts[at].device_bytes + beside[at])
        if any(beside):
            return replace(layouts[at], state_device_bytes=sum(weights), seconds=seconds)
        # They take turns, so each run sends to the card all that stays there during a turn.
        sent = sum(size - each.state_host_bytes for size, each in zip(weights, layouts, strict=True))
        seconds += sent / parts[0].state.link_bytes_per_second
        layout = replace(layouts[at], state_host_bytes=sum(weights), seconds=seconds, is_resident=False)
        return layout if layout.host_bytes <= limits.host_bytes else None
    return None


def longest_of(
    parts: Sequence[Component], limits: Allowance, traced_at: int, most: int, step: int = 1
) -> int:
    """A multiple of `step`; 0 if none fits."""
    lengths = range(step, most + 1, step)
    count = bisect_left(lengths, True, key=lambda each: layout_of(parts, each, limits, traced_at) is None)
    if count in (0, len(lengths)):
        return most if count else 0
    return on_grid(lengths[count - 1]) // step * step


def _alone(part: Component, length: int, limits: Allowance, traced_at: int) -> Layout | None:
    state, least, costs = part.state, part.growth.at(length), part.costs
    if length > traced_at:  # Only a bound is known of the plain call there.
        ratio = (length / traced_at) ** part.growth.dimensions
        costs = replace(costs, eager_bytes=int(costs.eager_bytes * ratio**part.growth.eager_degree))
    if not part.is_plannable:
        share = min(least.working_bytes / max(part.growth.at(traced_at).working_bytes, 1), 1)
        costs = replace(costs, eager_bytes=int(costs.eager_bytes * share + costs.fixed_bytes * (1 - share)))
        least = replace(least, working_bytes=costs.eager_bytes, checkpoint_bytes=0)
    room, best = limits.device_bytes - least.outside_bytes, None
    has_host = limits.host_bytes >= least.checkpoint_bytes
    left = room - state.resident_bytes
    if left >= state.resident_step_bytes and (run := costs.within(left, least, has_host)):
        run = replace(run, device_bytes=max(run.device_bytes, state.resident_step_bytes))
        best = Layout(
            run, state.resident_bytes, 0, least.outside_bytes, run.seconds + state.update_seconds, True
        )
        if costs.eager_bytes <= left:
            return best
    found = min(_offloaded(state, costs, least, room, limits.host_bytes), key=_seconds, default=None)
    return found if found and (best is None or found.seconds < _WORTHWHILE * best.seconds) else best


def _seconds(layout: Layout) -> float:
    return layout.seconds


def _offloaded(state: StateSizes, costs: CallCosts, least: Least, room: int, host_bytes: int) -> list[Layout]:
    low = max(min(costs.least_bytes(least), costs.eager_bytes), state.own_step_bytes)
    high = min(room - state.least_bytes, max(costs.eager_bytes, low))
    # Activations get only what the host has beyond all of the state.
    has_host, found = host_bytes >= state.offloaded_bytes + least.checkpoint_bytes, []
    for at in range(_DIVISIONS + 1 if low <= high else 0):
        size = low + (high - low) * at // _DIVISIONS
        if run := costs.within(size, least, has_host):
            away, seconds = state.offloaded(room - size, run.seconds)
            on_device = min(room - size, state.offloaded_bytes + state.least_bytes + state.overlap_bytes)
            away = state.offloaded_bytes if run.host_bytes else away
            layout = Layout(
                replace(run, device_bytes=size), on_device, away, least.outside_bytes, seconds, False
            )
            found += [layout] * (layout.host_bytes <= host_bytes)
    return found
