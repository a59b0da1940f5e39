"""Gradients that can be differentiated again, as `create_graph=True` asks of a fitted result.

They are the results of another call, which starts over from the inputs and takes a gradient itself. That is
fitted like any other, so the next backward pass has a plan too.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

import snugfit
from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import Sealed
from snugfit.internal.sizes import current_values, with_numbers
from snugfit.internal.text import format_size
from snugfit.plugin import TrainingStep
from snugfit_autochunk._plan.step_plans import StepPlans

_MOST_KEPT = 4
_SPLIT_DROPOUT = (
    "create_graph=True starts over from the inputs, and in this budget its dropout would not draw what the "
    "forward pass drew. Take the gradient inside the fitted function, or raise the budget."
)


class _Gradients(Sealed):
    def __init__(self, step: TrainingStep, roots: Sequence[int], goals: Sequence[int]) -> None:
        self._forward: fx.Graph = with_numbers(step.forward)
        self._run: Any = step.run_plainly
        self._roots, self._goals = roots, goals

    def __call__(self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor | None]:
        # One input may stem from another, and each is to get only its own share.
        given = [each.view_as(each) if at in self._goals else each for at, each in enumerate(inputs)]
        results = self._run(self._forward, given)
        pairs = [
            (results[at], x)
            for at, x in zip(self._roots, cotangents, strict=True)
            if results[at].requires_grad
        ]
        if not (pairs and self._goals):
            return [None] * len(self._goals)
        roots, seeds = zip(*pairs, strict=True)
        goals = [given[at] for at in self._goals]
        return torch.autograd.grad(roots, goals, seeds, create_graph=True, allow_unused=True)


class HigherOrder:
    def __init__(self, step: TrainingStep, plans: StepPlans, budget: int | None, fuse: bool) -> None:
        self._step, self._plans, self._budget, self._fuse = step, plans, budget, fuse
        self._fitted = lru_cache(_MOST_KEPT)(self._fit)

    def _fit(self, roots: tuple[int, ...], goals: tuple[int, ...], sizes: str) -> Any:
        budget: Any = "min" if self._budget is None else max(self._budget - self._plans.result_bytes(), 1)
        options: Any = {"fuse": None if self._fuse else False, "host_budget": self._plans.host_bytes}
        return snugfit.fit(_Gradients(self._step, roots, goals), budget, **options)

    def __call__(
        self, inputs: Sequence[Tensor], given: dict[int, Tensor], goals: tuple[int, ...]
    ) -> Sequence[Tensor | None]:
        fitted, held = self._fitted(tuple(given), goals, repr(current_values())), self._plans.result_bytes()
        args = list(inputs), list(given.values())
        try:
            with torch.autocast(self._step.eager.device.type, enabled=False):
                plans = self._plans
                if plans.splits_dropout or (plans.is_random and "keyed_mask" in fitted.plan(*args).code):
                    raise SnugfitError(_SPLIT_DROPOUT)
                return fitted(*args)  # type: ignore[no-any-return]
        except BudgetError as error:
            least = (error.minimum_bytes or 0) + held
            raise BudgetError(
                "With create_graph=True the backward pass starts over, and prepares for the next. That "
                f"needs a budget of {format_size(least)} ({least:,} bytes).",
                minimum_bytes=least,
            ) from None
