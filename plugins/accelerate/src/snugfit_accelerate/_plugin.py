"""The hooks that this package answers."""

import sys
from collections.abc import Mapping
from typing import Any

from snugfit.plugin import hookimpl


def _is(value: object, module: str, name: str) -> bool:
    """Whoever has such an object has imported its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@hookimpl
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    if _is(target, "accelerate.accelerator", "Accelerator"):
        from snugfit_accelerate._accelerator import fit_accelerator

        return fit_accelerator(target, options)
    if _is(target, "torch.nn.parallel", "DistributedDataParallel") and "_is_accelerate_prepared" in vars(
        target
    ):
        from snugfit_accelerate._prepared import fit_inside_ddp

        return fit_inside_ddp(target, options)
    if _is(options["optimizer"], "accelerate.optimizer", "AcceleratedOptimizer"):
        from snugfit_accelerate._prepared import fit_with_prepared_optimizer

        return fit_with_prepared_optimizer(target, options)
    return None
