"""What `fitted.plan(...)` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from snugfit._graph.fitted import FittedGraph
from snugfit._picture import Bar, Picture, Placement, fragment, placement_table
from snugfit._plan.advice import BudgetAdvice
from snugfit._plan.budgets import Budget, HostBudget
from snugfit._plan.choice import Chooser
from snugfit._plan.ledger import Ledger
from snugfit._plan.picture import picture_of
from snugfit._plan.traces import Trace
from snugfit._text.sizes import format_size
from snugfit._text.tables import format_seconds, table

_LOOPS_SHOWN = 24


@dataclass(frozen=True, repr=False)
class Plan:
    peak_bytes: int
    eager_peak_bytes: int
    seconds: float
    """The predicted time of a call."""
    code: str
    """The Python that runs."""
    verified: bool
    """False if a part of the call could not be traced: the figures then leave that part out."""
    _report: str = field(compare=False)
    _picture: Picture = field(compare=False)
    _advice: BudgetAdvice | None = field(compare=False, default=None)
    """It takes a search of its own, so it waits until the plan is printed."""
    host_bytes: int = 0
    """The most that the call keeps on the host at once."""
    _figures: str = field(compare=False, default="")
    """The start of the report, before the table of what lives where."""

    def __repr__(self) -> str:
        return f"{self._report}\n{self._advice.text()}".rstrip() if self._advice else self._report

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_report": repr(self), "_advice": None}

    def _repr_html_(self) -> str:
        return fragment(self._picture, "Plan")


def describe_plan(
    trace: Trace,
    fitted: FittedGraph | None,
    budget: int | None,
    doubts: Sequence[str] = (),
    remarks: Sequence[str] = (),
    advice: BudgetAdvice | None = None,
) -> Plan:
    """With no `fitted` graph the model runs as it is. `doubts` are further reasons why it is unverified."""
    picture = picture_of(trace, fitted)
    track = picture.fitted or picture.eager
    peak, seconds = track.peak_bytes, track.seconds
    rows = [
        ("", "peak", "predicted time"),
        ("eager", format_size(trace.peak_bytes), format_seconds(picture.eager.seconds)),
        ("fitted", format_size(peak), format_seconds(seconds)),
    ]
    lines = [
        f"Plan on {trace.device}, budget {'min' if budget is None else format_size(budget)}",
        *table(rows, "<>>"),
    ]
    if fitted is not None and fitted.loops:
        loops = [
            (
                loop.module,
                f"{loop.chunk} of {loop.extent}",
                format_size(loop.peak_bytes),
                format_seconds(loop.seconds),
            )
            for loop in fitted.loops
        ]
        lines += ["", *table([("loop", "piece", "peak", "time"), *loops[:_LOOPS_SHOWN]], "<>>>")]
        lines += [f"  and {len(loops) - _LOOPS_SHOWN} more"] * (len(loops) > _LOOPS_SHOWN)
    notes = list(fitted.notes) if fitted else ["The model runs as it is."]
    host_bytes = fitted.host_bytes if fitted else 0
    notes += [*[f"{format_size(host_bytes)} of activations wait on the host."] * bool(host_bytes), *remarks]
    unverified = [*trace.unverified_with(fitted), *doubts]
    notes += [f"Unverified: {note}." for note in unverified]
    if trace.capture.gap is not None:
        notes.append("These figures end at that gap. What follows it is fitted as the call runs.")
    code = "# The model runs as it is.\n" if fitted is None else fitted.listing or fitted.module.code
    picture = replace(picture, budget_bytes=budget, code=code, notes=tuple(notes))
    placed = ["", *placement_table(picture.placements)] if picture.placements else []
    report, figures = "\n".join(lines + placed + notes), "\n".join(lines)
    advice = advice if fitted else None
    return Plan(
        peak, trace.peak_bytes, seconds, code, not unverified, report, picture, advice, host_bytes, figures
    )


def with_state(
    plan: Plan,
    text: str,
    placements: Sequence[Placement],
    notes: Sequence[str],
    bars: Sequence[Bar],
    budget: int,
) -> Plan:
    """For a call beside a model's state. `text` is printed, and the picture has the same as its own parts."""
    every = tuple(dict.fromkeys([*plan._picture.notes, *notes]))
    picture = replace(plan._picture, notes=every, placements=tuple(placements))
    picture = replace(picture, bars=tuple(bars), device_budget_bytes=budget)
    report = "\n".join([plan._figures, *plan._picture.notes, "", text])
    return replace(plan, _report=report, _picture=picture)


def plan_of(trace: Trace, budget: int | str, host_budget: int | str = 0) -> Plan:
    """As `fit` would plan with these budgets on the trace's device, but never in doubt."""
    chooser = Chooser(
        Budget.parse(budget), None, False, HostBudget.parse(host_budget).for_activations, only_if_sure=True
    )
    fitted = chooser.for_whole_call(trace, Ledger())
    return describe_plan(trace, fitted, chooser.limit(trace, Ledger()), advice=chooser.advice(trace))
