"""`snugfit.report`, and what it returns."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from snugfit._journal.journal import HOLDERS, Journal, name_of
from snugfit._journal.peaks import higher
from snugfit._meter import RUNNING
from snugfit._picture import Section, sections_fragment
from snugfit._report.parts import fitted_parts
from snugfit._report.sentences import how_to_measure, sentences
from snugfit._run.wrappers import unwrapped
from snugfit._text.sizes import format_size

_WIDTH = 110


@dataclass(frozen=True, repr=False)
class FitReport:
    """What had happened when it was made. For an object with several fitted parts, it covers them all."""

    calls: int
    traces: int
    """How many times a call had to be traced."""
    plans: int
    """How many plans were made, or read from the cache folder."""
    peak_bytes: int | None
    """The highest peak that was measured, backward pass included. None if none was."""
    budget_bytes: int | None
    """The budget of the call with that peak, or else of the latest call. None for "min"."""
    verified: bool
    """False if some call's memory could not all be predicted, or a call ran with no budget."""
    parts: Mapping[str, "FitReport"] = field(compare=False)
    """Those of a trainer, a pipeline or the like, by name. Empty for a fitted model or function."""
    _sections: Sequence[Section] = field(compare=False)
    _footnotes: Sequence[str] = field(compare=False)

    def __repr__(self) -> str:
        lines = []
        for section in self._sections:
            lines += [section.title, *(_wrapped(each, "  ", "    ") for each in section.sentences)]
        return "\n".join([*lines, *(_wrapped(each, "", "") for each in self._footnotes)])

    def _repr_html_(self) -> str:
        return sections_fragment(self._sections, self._footnotes)


def report(fitted: Any) -> FitReport:
    """What `fitted` has done so far and why, its measured peak, and how often it traced and planned.

    `fitted` is what `snugfit.fit` or `snugfit.offload` returned: a model, a function, or an object with
    fitted parts, such as a trainer. Print the result, or show it in a notebook.

    Peaks are read from counters that run anyway, and none is reset. On CUDA a call is measured if it raises
    `torch.cuda.max_memory_allocated()`; on the CPU, if it runs inside `snugfit.watch`.
    """
    for meter in list(RUNNING):
        meter.catch_up()
    model, runtime = unwrapped(fitted)
    if runtime is not None:
        if not hasattr(runtime, "journal"):
            raise TypeError("snugfit.report does not cover a sharded model. Print its sharding plan instead.")
        return _of_one(name_of(model), runtime)
    parts = {name: _of_one(name, each) for name, each in fitted_parts(fitted).items()}
    if not parts and id(fitted) in HOLDERS:
        empty = Section(type(fitted).__name__, ["No part of it has been fitted yet."], None, None)
        return FitReport(0, 0, 0, None, None, True, {}, [empty], ())
    if not parts:
        raise TypeError(
            f"snugfit.report takes what snugfit.fit returned, but this {type(fitted).__name__} is not fitted "
            "and holds no fitted part. Pass the result of snugfit.fit(model), not the model."
        )
    return _of_all(parts)


def _of_one(name: str, runtime: Any) -> FitReport:
    journal: Journal = runtime.journal
    kinds, options = list(journal.calls.values()), runtime.options
    peak = higher(*(each.peaks.whole for each in kinds))
    budget = peak.budget_bytes if peak else journal.budget_bytes
    budget = budget if journal.is_of_device else budget or options.budget.fixed_bytes
    if journal.is_of_device:
        limit = f", device budget {format_size(budget)}" if budget else ""
    elif options.budget.is_auto:
        limit = ', budget "auto"' + (f" ({format_size(budget)})" if budget else "")
    else:
        limit = f", budget {format_size(budget)}" if budget else ', budget "min"'
    title = name + f" on {journal.device}" * (journal.device is not None) + limit
    state = runtime.state() if journal.is_of_device else None
    text = tuple(sentences(journal, state, name, options.fuse is True or options.compile))
    return FitReport(
        calls=sum(each.counts.total() for each in kinds),
        traces=journal.traces.total(),
        plans=journal.plans.total(),
        peak_bytes=None if peak is None else peak.peak_bytes,
        budget_bytes=budget,
        verified=not journal.doubts,
        parts={},
        _sections=[Section(title, text, None if peak is None else peak.peak_bytes, budget)],
        _footnotes=how_to_measure(journal),
    )


def _of_all(parts: Mapping[str, FitReport]) -> FitReport:
    reports = list(parts.values())
    measured = (each for each in reports if each.peak_bytes is not None)
    peak = max(measured, key=lambda each: each.peak_bytes or 0, default=None)
    return FitReport(
        calls=sum(each.calls for each in reports),
        traces=sum(each.traces for each in reports),
        plans=sum(each.plans for each in reports),
        peak_bytes=None if peak is None else peak.peak_bytes,
        budget_bytes=(peak or max(reports, key=lambda each: each.calls)).budget_bytes,
        verified=all(each.verified for each in reports),
        parts=parts,
        _sections=[section for each in reports for section in each._sections],
        _footnotes=list(dict.fromkeys(note for each in reports for note in each._footnotes)),
    )


def _wrapped(text: str, first: str, later: str) -> str:
    """A path, a name or a piece of code stays whole, so that it can be copied."""
    filled = textwrap.fill(
        re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return filled.replace("\0", " ")
