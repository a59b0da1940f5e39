"""Fit an unmodified PyTorch model into a memory budget."""

from typing import TYPE_CHECKING

from snugfit import plugin
from snugfit._errors import BudgetError, SnugfitError
from snugfit._exports import lazy_exports as _lazy_exports
from snugfit._pickles import keep_old_names as _keep_old_names
from snugfit._untested_torch import check_imports as _check_imports
from snugfit._watch import watch

if TYPE_CHECKING:
    from snugfit._estimate import estimate
    from snugfit._load import load_safetensors
    from snugfit._offload import offload
    from snugfit._report.report import report
    from snugfit._run.fit import fit
    from snugfit._sharding import plan_sharding, shard

__all__ = [
    "BudgetError",
    "SnugfitError",
    "estimate",
    "fit",
    "load_safetensors",
    "offload",
    "plan_sharding",
    "plugin",
    "report",
    "shard",
    "watch",
]

_check_imports()
_keep_old_names()


__getattr__ = _lazy_exports(
    "snugfit",
    {
        "_estimate": "estimate",
        "_load": "load_safetensors",
        "_offload": "offload",
        "_report.report": "report",
        "_run.fit": "fit",
        "_sharding": "plan_sharding shard",
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
