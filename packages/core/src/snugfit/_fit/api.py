"""`snugfit.fit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from snugfit._fit.budgets import Budget
from snugfit._fit.outputs import parse_outputs
from snugfit._fit.wrappers import Options, wrap


def fit(
    model: Callable[..., Any],
    budget: int | float | str = "auto",
    *,
    outputs: Sequence[str] | None = None,
    fuse: bool | None = None,
    compile: bool = False,
) -> Any:
    """`model`, made to run within `budget` with the same results. It plans on its first call.

    `budget` bounds the bytes that a call allocates on its device: outputs count, weights and inputs do
    not. It is a size such as "3GiB", "auto" for what is free, or "min". A call that cannot fit raises
    `BudgetError` before it runs.

    `outputs` names the fields of the result to compute. `fuse` asks for fused kernels: None where the
    budget binds, True always, False never. `compile` also runs Inductor.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or another callable, but got {type(model).__name__}.")
    if not isinstance(fuse, bool | None) or not isinstance(compile, bool):
        raise TypeError(
            f"fuse must be True, False or None and compile a bool, but got {fuse!r} and {compile!r}."
        )
    return wrap(model, Options(Budget.parse(budget), parse_outputs(outputs), fuse, compile))


# Pickles name the function by this path.
fit.__module__ = "snugfit"
