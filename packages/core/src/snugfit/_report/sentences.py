"""A journal in words."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from snugfit._journal.entry import CallEntry, Way
from snugfit._journal.journal import Calls, Journal, ModelState
from snugfit._journal.peaks import Measured
from snugfit._text.sizes import format_size

_SHOWN = 3
_WHY_UNMEASURED = {
    "cuda": "An earlier, higher peak hides a call's.",
    "cpu": "PyTorch keeps no peak for the CPU.",
}
_STATE = ("weights", "gradients", "optimizer state")


def sentences(journal: Journal, state: ModelState | None, title: str, always_plans: bool) -> Iterator[str]:
    """What `title` names is not named again."""
    if state is not None:
        yield _state(state)
    kinds = list(journal.calls.items())
    if not kinds:
        yield "No call has run yet."
    for (name, has_gradients), calls in kinds:
        for way, count in list(calls.counts.items()):
            subject = f"{_some(count, 'call')}{f' of {name}' * (name != title)}"
            deed = _deed(calls.largest[way], count, always_plans)
            yield f"{subject} {'with' if has_gradients else 'without'} gradients {deed}"
        yield _peak(calls, has_gradients, journal, state)
    yield from (f"{_times(count).capitalize()}, {what}." for what, count in list(journal.events.items()))
    told = [entry.reason for _, calls in kinds for entry in list(calls.largest.values()) if entry.reason]
    doubts = [each for each in list(journal.doubts.values()) if not any(reason in each for reason in told)]
    yield from (f"The budget is unverified: {_short(doubt)}." for doubt in doubts[:_SHOWN])
    if more := len(doubts[_SHOWN:]):
        yield f"It is unverified for {_some(more, 'more reason')}."
    if journal.traces or journal.plans:
        yield f"{_tally('Traced', journal.traces)} {_tally('Planned', journal.plans)}"


def how_to_measure(journal: Journal) -> list[str]:
    """Nothing, unless some kind of call has no measured peak."""
    if journal.device is None or all(calls.peaks.whole for calls in list(journal.calls.values())):
        return []
    if (why := _WHY_UNMEASURED.get(journal.device.type)) is None:
        return [f"Peaks are not measured on {journal.device.type}."]
    watch = f'with snugfit.watch(device="{journal.device}"):'
    return [f"{why} To measure one, run a call and its backward pass in `{watch}`."]


def _state(state: ModelState) -> str:
    def listed(sizes: Iterable[tuple[str, int]]) -> str:
        return ", ".join(f"{name} {format_size(size)}" for name, size in sizes if size and name in _STATE)

    on_device = listed((each.name, each.device_bytes) for each in state.placements)
    stays, is_ = ("stays", "is") if state.is_current else ("stayed", "was")
    if not state.is_offloaded:
        return f"All of the model's state {stays} on the device{f': {on_device}' * bool(on_device)}."
    sides = {"host": listed((each.name, each.host_bytes) for each in state.placements), "device": on_device}
    split = "".join(f" On the {side}: {sizes}." for side, sizes in sides.items() if sizes)
    return f"The model's state {is_} offloaded, because {state.why}.{split}"


def _deed(entry: CallEntry, count: int, always_plans: bool) -> str:
    it = "it" if count == 1 else "the largest"
    size, reason = format_size(entry.eager_bytes), _short(entry.reason)
    need = "up to " * entry.is_bound + size
    if entry.way is Way.UNBUDGETED:
        return f"ran unchanged, with no budget, because {reason}."
    if entry.way is Way.AS_IT_IS and entry.reason:
        return f"ran unchanged: {reason}."
    if entry.way is Way.AS_IT_IS:
        return f"ran unchanged, as {it} needs {'at most' if entry.is_bound else 'only'} {size}."
    if entry.way is Way.PLANNED:
        asked = " `fuse=True` or `compile=True` asks for a plan in any case." * always_plans
        return f"ran with a plan, as {it} would need {need} without one. The plan {_levers(entry)}.{asked}"
    piece = "part" if entry.way is Way.IN_PARTS else "module call"
    how = (
        f"ran in parts, because of a graph break: {reason}."
        if entry.way is Way.IN_PARTS
        else f"ran one module at a time, because {reason}."
    )
    if not entry.planned_graphs:
        return f"{how} Each {piece} fitted unchanged."
    return (
        f"{how} {entry.planned_graphs:,} of {_some(entry.graphs, piece)} had a plan. The largest would need "
        f"{need} without one, and its plan {_levers(entry)}."
    )


def _levers(entry: CallEntry) -> str:
    largest = max(entry.loops, key=lambda each: each.seconds, default=None)
    levers = []
    if largest is not None:
        which = "the longest " * (len(entry.loops) > 1)
        place = "module " * largest.module[:1].isdigit() + largest.module
        levers.append(f"runs {_some(len(entry.loops), 'chunked loop')} ({which}in {place})")
    if entry.recomputed:
        levers.append(f"recomputes {_some(entry.recomputed, 'operator')} for the backward pass")
    if entry.host_bytes:
        levers.append(f"keeps {format_size(entry.host_bytes)} of activations on the host")
    *first, last = levers or ["needs no loops: it only fuses, reorders or frees earlier"]
    return f"{', '.join(first)} and {last}" if first else last


def _peak(calls: Calls, has_gradients: bool, journal: Journal, state: ModelState | None) -> str:
    peaks, total = calls.peaks, calls.counts.total()
    entries = list(calls.largest.values())
    is_known = all(each.way in (Way.AS_IT_IS, Way.PLANNED) and each.graphs for each in entries)
    most = state.peak_bytes if state else max(each.peak_bytes for each in entries)
    predicted = f" The prediction is {format_size(most)}." * is_known
    if peaks.whole is None:
        if peaks.bound is not None:
            return f"Peak: not measured, but at most {format_size(peaks.bound.peak_bytes)}.{predicted}"
        if peaks.forward is not None:
            forward = format_size(peaks.forward.peak_bytes)
            return f"Peak: {forward} in the forward pass; the backward pass was not measured.{predicted}"
        return f"Peak: not measured.{predicted}"
    what = ["backward pass included"] * has_gradients
    if state is not None:
        on_cpu = journal.device is not None and journal.device.type == "cpu"
        what = ["all that was allocated inside the watch" if on_cpu else "all tensors on the device"]
    what += [f"in {peaks.calls:,} of {total:,} calls"] * (peaks.calls < total)
    text = f"Measured peak: {_against_budget(peaks.whole)}" + f" ({', '.join(what)})" * bool(what) + "."
    if peaks.whole.peak_bytes > (peaks.whole.budget_bytes or peaks.whole.peak_bytes):
        on_cuda = journal.device is not None and journal.device.type == "cuda"
        others = "whatever else your code allocated meanwhile, such as a loss outside the model"
        text += f" It includes {others}{', and one-time cuBLAS workspaces' * on_cuda}.{predicted}"
    return text


def _against_budget(measured: Measured) -> str:
    peak, budget = measured
    if budget is None:
        return format_size(peak)
    share = "under 1%" if 100 * peak < budget else f"{peak / max(budget, 1):.0%}"
    side = f"{format_size(peak - budget)} over" if peak > budget else f"{share} of"
    return f"{format_size(peak)}, {side} the budget of {format_size(budget)}"


def _tally(verb: str, causes: Counter[str]) -> str:
    counted = Counter(dict(causes))
    if not counted:
        return f"Never {verb.lower()}."
    shown = [cause for cause in counted if cause in dict(counted.most_common(2 * _SHOWN))]
    is_alone = len(counted) == 1
    parts = [cause + f", {_times(counted[cause])}" * (counted[cause] > 1 and not is_alone) for cause in shown]
    parts += ["other causes"] * (len(shown) < len(counted))
    return f"{verb} {_times(counted.total())}, for {'; '.join(parts)}."


def _short(text: str) -> str:
    """An installed library's file is named from its package."""
    return re.sub(r"\([^()]*[/\\](?:site|dist)-packages[/\\]", "(", text)


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
