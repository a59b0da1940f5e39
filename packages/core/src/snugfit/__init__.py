"""Fit an unmodified PyTorch model into a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit import plugin
from snugfit._errors import BudgetError, SnugfitError
from snugfit._pickles import keep_old_names as _keep_old_names
from snugfit._untested_torch import check_imports as _check_imports
from snugfit._watch import watch

if TYPE_CHECKING:
    from snugfit._estimate import estimate
    from snugfit._offload import offload
    from snugfit._run.fit import fit
    from snugfit._sharding import plan_sharding, shard

__all__ = [
    "BudgetError",
    "SnugfitError",
    "estimate",
    "fit",
    "offload",
    "plan_sharding",
    "plugin",
    "shard",
    "watch",
]

_check_imports()
_keep_old_names()

# These import torch, which takes seconds.
_LAZY = {
    "estimate": "snugfit._estimate",
    "fit": "snugfit._run.fit",
    "offload": "snugfit._offload",
    "plan_sharding": "snugfit._sharding",
    "shard": "snugfit._sharding",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
