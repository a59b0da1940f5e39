"""`snugfit limit`: the longest input that fits a budget, as the model is and fitted."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass

from snugfit import BudgetError, SnugfitError
from snugfit.internal.planning import Trace, plan_of
from snugfit.internal.text import forgotten_unit_hint, format_seconds, format_size, parse_size, table
from snugfit_cli._analysis.confirm import Confirmation, confirm_lengths
from snugfit_cli._analysis.planning import fit_call, trace_of
from snugfit_cli._analysis.search import LONGEST, longest
from snugfit_cli._predict.comparison import Comparison
from snugfit_cli._predict.growth import Unpredictable
from snugfit_cli._predict.state import state_of
from snugfit_cli._predict.ways import Ways, limits_of
from snugfit_cli._terminal.options import Request, check_one_question
from snugfit_cli._terminal.output import Exit, Report, verdict, working
from snugfit_cli._workloads.devices import (
    Capacity,
    as_typed,
    capacity_of,
    card_data,
    card_lines,
    choose_device,
    name_of,
    on_the_named_card,
)
from snugfit_cli._workloads.workload import Workload, default_lengths, prepare, source_of


@dataclass(frozen=True)
class _Found:
    length: int
    peak_bytes: int | None = None
    seconds: float | None = None


class _Lengths:
    """What each length needs. The latest trace is kept, as the last probe is often the answer."""

    def __init__(self, workload: Workload, along: Sequence[str]) -> None:
        self._workload, self._along = workload, along
        self._label = ",".join(along)
        self.eager: dict[int, _Found] = {}
        self.least: dict[int, int] = {}
        self.notes: dict[str, None] = {}
        self._latest: tuple[int, Trace] | None = None

    def _trace(self, length: int) -> Trace:
        if self._latest is None or self._latest[0] != length:
            sizes = dict.fromkeys(self._along, length)
            self._latest = length, trace_of(self._workload, self._workload.request.outputs, sizes)
        trace = self._latest[1]
        if trace.capture.gap is not None:
            raise SnugfitError(
                f"The limit cannot be predicted, as the call cannot be traced whole: {trace.capture.gap}. "
                "`snugfit run` measures one size at a time."
            )
        self.notes.update(dict.fromkeys(trace.unverified))
        return trace

    def eager_bytes(self, length: int) -> int:
        with working(f"Tracing {self._label}={length}"):
            trace = self._trace(length)
        self.eager[length] = _Found(length, trace.peak_bytes, trace.timeline().wall_seconds)
        return int(trace.peak_bytes)

    def least_bytes(self, length: int) -> int:
        """A plan for the budget itself would only say yes or no. A refusal says how far off it is."""
        if length not in self.least:
            with working(f"Planning {self._label}={length}"):
                try:
                    self.least[length] = plan_of(self._trace(length), 1).peak_bytes
                except BudgetError as error:
                    self.least[length] = error.minimum_bytes or self._trace(length).peak_bytes
        return self.least[length]

    def planned(self, length: int, budget: int) -> _Found:
        with working(f"Planning {self._label}={length} within the budget"):
            plan = plan_of(self._trace(length), budget)
        return _Found(length, plan.peak_bytes, plan.seconds)


@on_the_named_card
def limit(
    request: Request,
    budget: str | None,
    device_memory: str | None,
    host_memory: str | None,
    along: Sequence[str],
    confirm: bool,
) -> Report:
    check_one_question(budget is not None, device_memory, host_memory)
    if confirm and (budget is None or request.quantise != "none"):
        raise SnugfitError("--confirm runs a call within a budget. Give --budget, and leave out --quantise.")
    device = choose_device(request.device, is_card=device_memory is not None, must_be_here=confirm)
    source, capacity = source_of(request), None if budget else capacity_of(device, device_memory)
    compares = capacity is not None and source.code is not None
    workload = prepare(request, device, real=confirm, along=along, source=source, short=compares)
    along = along or default_lengths(source)
    if along[0] not in workload.sizes:
        raise SnugfitError(f"{request.model} has no size to grow. Give one with --input, as in 1xNx64.")
    if capacity is None:
        return _within(workload, budget or "", along, confirm)
    if compares:
        # The search below is for one model, which would pass a pipeline's denoiser off as all of it.
        with suppress(*[Unpredictable] * (not source.others)):
            return _for_the_card(Ways(workload, limits_of(capacity, device, host_memory), along), capacity)
        workload = prepare(request, device, along=along, source=source)
    state = state_of(workload, request.optimizer).resident_bytes
    if not (spare := capacity.budget_beside(state)):
        raise BudgetError(
            f"The model's state, {format_size(state)}, leaves no budget on {capacity.description}. "
            "`snugfit estimate` says what else would help."
        )
    return _within(workload, as_typed(spare), along, confirm)


def _for_the_card(ways: Ways, capacity: Capacity) -> Report:
    compared, asked = Comparison.of(ways, by_longest=True), ways.asked
    code = Exit.FITS if compared.chosen else Exit.OVER_BUDGET
    lines = [*asked.heading(), f"On {capacity.description}", *card_lines(asked.device), ""]
    data = {**asked.data(), "card": card_data(asked.device), "max_length": ways.stated, **compared.data()}
    data["line"] = compared.code[-1] if compared.chosen else None
    return Report(data, [*lines, *compared.lines(), "", *compared.conclusion()], code)


def _within(workload: Workload, budget: str, along: Sequence[str], confirm: bool) -> Report:
    request, device, budget_bytes = workload.request, workload.device, parse_size(budget)
    stated = [workload.source.max_sizes[name] for name in along if name in workload.source.max_sizes]
    most = LONGEST if request.ignore_max else min(stated, default=LONGEST)
    lengths = _Lengths(workload, along)
    found = _search(lengths, budget, workload.sizes[along[0]], most)
    eager, fitted = found["eager"].length, found["fitted"].length
    runs = confirm_lengths(workload, along, budget_bytes, eager, fitted) if confirm else {}
    notes = [f"Unverified: {note}." for note in lengths.notes] + _notes(workload, fitted, most, stated)
    code = Exit.FITS if all(each.holds for name, each in runs.items() if name in found) else Exit.OVER_BUDGET
    line = f"model = {fit_call(budget, request.outputs)}"
    lines = [
        *workload.heading(without=along),
        f"On {name_of(device)}, within {format_size(budget_bytes)} beyond weights and inputs",
        *card_lines(device),
        "",
        *_table(" = ".join(along), found, runs),
        "",
        *notes,
        *(each.note for each in runs.values() if each.note),
        verdict(_sentence(eager, fitted, bool(runs), code), code),
        f"  {line}",
    ]
    data = {
        **workload.data(),
        "card": card_data(device),
        "sizes": {name: size for name, size in workload.sizes.items() if name not in along},
        "along": along,
        "budget_bytes": budget_bytes,
        **{name: {**asdict(each), "at_maximum": each.length == most} for name, each in found.items()},
        "ratio": fitted / eager if eager else None,
        "max_length": min(stated, default=None),
        "confirmed": {name: asdict(each) for name, each in runs.items()} if confirm else None,
        "line": line,
        "notes": notes,
    }
    return Report(data, lines, code)


def _search(lengths: _Lengths, budget: str, start: int, most: int) -> dict[str, _Found]:
    budget_bytes = parse_size(budget)
    length = longest(lengths.eager_bytes, budget_bytes, start, most)
    eager = lengths.eager.get(length, _Found(0))
    if length < most:
        length = longest(lengths.least_bytes, budget_bytes, 2 * length or 1, most)
    if length > eager.length:
        return {"eager": eager, "fitted": lengths.planned(length, budget_bytes)}
    if not eager.length:
        least = lengths.least_bytes(1)
        raise BudgetError(
            f"Not even a length of 1 fits in {format_size(budget_bytes)}: it needs {format_size(least)}. "
            f"Raise the budget, or lower another --size.{forgotten_unit_hint(budget)}",
            minimum_bytes=least,
        )
    return {"eager": eager, "fitted": eager}


def _notes(workload: Workload, fitted: int, most: int, stated: Sequence[int]) -> list[str]:
    if fitted == LONGEST:
        return [f"The search ends at {LONGEST:,}, which still fits."]
    if fitted == most:
        return [
            f"{most:,} is the most that the model says it takes, and memory would allow more. If it has no "
            "table of positions to run out of, as with rotary ones, --ignore-max searches past that."
        ]
    if stated and fitted > min(stated):
        return [f"The model says that it takes at most {min(stated):,}."]
    if workload.source.make_labels and not workload.request.outputs:
        return ["Results must exist whole. If only the loss is needed, --outputs loss may allow much more."]
    return []


def _table(label: str, found: dict[str, _Found], runs: dict[str, Confirmation]) -> list[str]:
    rows = [["", label, "predicted peak", "time", *(["measured peak", "time"] if runs else [])]]
    for name, each in found.items():
        cells = [name, f"{each.length:,}" if each.length else "none fits", *_figures(each)]
        rows.append(cells + (_figures(runs.get(name, _Found(0))) if runs else []))
    return table(rows, "<" + ">" * (len(rows[0]) - 1))


def _figures(of: _Found | Confirmation) -> list[str]:
    if of.peak_bytes is None or of.seconds is None:
        return ["", ""]
    return [format_size(of.peak_bytes), format_seconds(of.seconds)]


def _sentence(eager: int, fitted: int, confirmed: bool, code: Exit) -> str:
    if code is not Exit.FITS:
        return "The runs did not confirm these lengths."
    gain = (
        f"Fitted, the input can be {fitted / eager:.1f}× as long." if eager else "It fits only when fitted."
    )
    gain = "Fitting allows no longer input." if fitted == eager else gain
    return f"{gain} {'Confirmed by running.' if confirmed else 'That is predicted: --confirm runs it.'}"
