"""`snugfit.fit` for a model or an optimizer that `accelerator.prepare` has returned."""

from collections.abc import Mapping
from typing import Any

import snugfit


def has_whole_device(options: Mapping[str, Any]) -> bool:
    return any(options[name] is not None for name in ("device_budget", "device", "optimizer"))


def fit_inside_ddp(model: Any, options: Mapping[str, Any]) -> Any:
    """DDP's own `forward` has to run at each step, so the budget goes to the module inside it."""
    if has_whole_device(options):
        raise snugfit.SnugfitError(
            "With a device_budget snugfit shards the model over the ranks itself, but prepare has wrapped "
            "this one in DistributedDataParallel. Fit the accelerator instead, before prepare: "
            "accelerator = snugfit.fit(Accelerator(), device_budget=...)."
        )
    model.module = snugfit.fit(model.module, **options)
    return model


def fit_with_prepared_optimizer(model: Any, options: Mapping[str, Any]) -> Any:
    """snugfit takes over the optimizer inside, and the wrapper goes on calling it."""
    wrapper = options["optimizer"]
    fitted = snugfit.fit(model, **{**options, "optimizer": wrapper.optimizer})
    wrapper.__setstate__({})  # With float16 it keeps the optimizer's `step`. This has it look that up again.
    return fitted
