"""The hooks that this package answers."""

import sys
from collections.abc import Mapping
from typing import Any

from snugfit.plugin import hookimpl

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


@hookimpl
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    for package in _PACKAGES:
        base = getattr(sys.modules.get(f"{package}.core.module"), "LightningModule", None)
        if base is not None and isinstance(target, base):
            from snugfit_lightning._module import fit_module

            return fit_module(target, base, options)
    return None
