"""The warnings of one fitted model. One cause gives one warning, which says what to do next."""

from collections.abc import Hashable, Sequence

from snugfit._call.capture import Gap
from snugfit._graph.fitted import FittedGraph
from snugfit._journal.journal import Journal
from snugfit._plan.advice import slowdown_of
from snugfit._plan.choice import Chooser
from snugfit._plan.doubts import CHECK, Doubt, about_gap
from snugfit._plan.traces import Trace
from snugfit._text.warning import warn

_MOST_NAMED = 3
OVERLAP = Doubt(
    "overlap",
    "the call writes into a tensor that shares memory with another of its inputs",
    "It runs unchanged, with no budget. Pass a .clone() of one of the two.",
)
CHANGED = Doubt(
    "changed",
    "the model's state changed while it was traced",
    "Each module that it calls is fitted separately. Do not change or call the original model from another "
    "thread during a fitted call.",
)
TRANSFORMED = "it is inside a torch.func transform or forward-mode differentiation"


class Warner:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def about(self, trace: Trace, fitted: FittedGraph | None = None) -> None:
        self.unverified(trace.doubts_with(fitted))
        spots = getattr(trace.capture, "blind_spots", ())
        if new := [what for what in spots if self._is_new(("reads", what))]:
            warn(
                f"The model is traced again on every call, because it reads {' and '.join(new)}, where "
                "snugfit cannot see a change. That is slow. Read it outside the call, and pass in the value.",
                on_each_rank=False,
            )

    def unverified(self, doubts: Sequence[Doubt]) -> None:
        """Those with the same remedy share a warning."""
        texts: dict[str, list[str]] = {}
        for cause, text, advice in doubts:
            if self._is_new(cause):
                self._journal.doubts[cause] = text
                texts.setdefault(advice, []).append(text)
        for advice, group in texts.items():
            more = [f"and {len(group) - _MOST_NAMED} more like these"] * (len(group) > _MOST_NAMED)
            named = "; ".join([*group[:_MOST_NAMED], *more])
            warn(f"The budget is unverified: {named}. {advice}", on_each_rank=False)

    def about_method(self, name: str, gap: Gap) -> None:
        """Its cause is the graph break's, so a module that meets the same break says no more."""
        text = f"what {name}() allocates between modules is unknown, because {gap}"
        advice = (
            "Each module that it calls is fitted, with the same results, but the method's own tensors are "
            f"not counted. {CHECK}, and lower the budget by any excess."
        )
        self.unverified([Doubt(about_gap(gap).cause, text, advice)])

    def about_transform(self) -> None:
        self._journal.doubts["transform"] = TRANSFORMED
        if self._is_new("transform"):
            warn(
                f"The model runs as it is, with no budget, because {TRANSFORMED}. To keep the budget, call "
                "the fitted model outside it, and take gradients with backward() or torch.autograd.grad.",
                on_each_rank=False,
            )

    def about_fault(self, cause: str, place: str) -> None:
        """Once for a place, as the error's text may name sizes. As an error it is raised each time."""
        if place not in self._journal.doubts:
            warn(
                f"snugfit failed, so the model runs as it is, with no budget. The cause is {cause} "
                f"({place}). To see the traceback for a bug report, make this warning an error: "
                'warnings.filterwarnings("error", "snugfit failed").'
            )
            self._journal.doubts[place] = f"snugfit failed with {cause} ({place})"

    def if_slow(self, trace: Trace, fitted: FittedGraph, chooser: Chooser) -> None:
        if (slowdown := slowdown_of(trace, fitted)) and self._is_new("slow"):
            advice = (found := chooser.advice(trace)) and found.text()
            warn(
                f"The budget is so tight that the call is predicted to take {slowdown:.1f} times as long. "
                + (advice or "If that matters, raise the budget or make the batch smaller."),
                on_each_rank=False,
            )

    def _is_new(self, cause: Hashable) -> bool:
        is_new = cause not in self._journal.warned
        self._journal.warned.add(cause)
        return is_new
