"""The table of how each operator is computed in a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

import snugfit_kernels  # noqa: F401  It defines its operators.
from snugfit.internal.operators import operators
from snugfit_autochunk._generate.lazy import Lazy, Space

ours = torch.ops.snugfit


class RuleSite(NamedTuple):
    space: Space
    dtype: torch.dtype
    """Of the call's first result. Each result is rounded to its own, as torch's kernel would round it."""


class Write(NamedTuple):
    """What an operator does to its first argument. With `places`, it adds along `dim`."""

    target: Lazy
    source: Lazy
    dim: int = 0
    places: Lazy | None = None


Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
"""Each takes a `RuleSite` and all the schema's arguments in order, with a `Lazy` for each tensor."""


def rule(names: str = "", *others: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys([*operators(names), *others], function))
        return function

    return register
