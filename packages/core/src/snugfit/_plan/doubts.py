"""Why a call's memory cannot all be predicted, and what the user can do about it."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import fx

from snugfit._call.capture import Gap
from snugfit._graph.effects import is_foreign, is_operator
from snugfit._graph.nodes import place_of

CHECK = "Check the real peak with snugfit.report(fitted)"
_IN_PARTS = (
    "This is a graph break, so the call runs in parts, with the same results. Each part is fitted, but what "
    f"the code at the break allocates is not counted. {CHECK}, and if it is too high, move that code out "
    "of the fitted call."
)
_BY_MODULES = (
    "The call cannot be traced whole, so each module that it calls is fitted separately, with the same "
    f"results, and what it allocates between them is not counted. {CHECK}."
)
_UNCOUNTED = f"So the temporary memory that it takes while it runs is not counted. {CHECK}"
_OF_TORCH = f"{_UNCOUNTED}, and lower the budget by any excess."
_OF_THE_USER = f"{_UNCOUNTED}, or have a plugin give the operator's cost through the snugfit_cost hook."
_OF_A_FUNCTION = f"That Function could not be traced, so its memory is a guess. {CHECK}."


class Doubt(NamedTuple):
    cause: Hashable
    """Equal for doubts that one change would remove, whatever the layer or the sizes."""
    text: str
    advice: str


def about_gap(gap: Gap) -> Doubt:
    line = re.search(r"\((.+:\d+)\)$", gap.place)
    cause = re.sub(r"\d+", "", gap.reason), line[1] if line else re.sub(r"\d+", "", gap.place)
    return Doubt(cause, str(gap), _IN_PARTS if gap.resumable else _BY_MODULES)


def doubts_about(gap: Gap | None, nodes: Sequence[fx.Node]) -> list[Doubt]:
    """`nodes` are those whose workspace is not known."""
    unknown = {_name_of(node.target): node for node in reversed(nodes)}
    return ([about_gap(gap)] if gap else []) + [
        Doubt(name, f"the workspace of {name} is not known, {place_of(node)}", _advice_on(node.target))
        for name, node in unknown.items()
    ]


def _name_of(target: Any) -> str:
    return str(target) if is_operator(target) else f"the autograd Function {target.__name__}"


def _advice_on(target: Any) -> str:
    return _OF_A_FUNCTION if not is_operator(target) else _OF_THE_USER if is_foreign(target) else _OF_TORCH
