"""The hooks that this package answers."""

import sys
from collections.abc import Sequence
from typing import Any

from snugfit.plugin import ModelSource, hookimpl

_PREFIX = "hf:"


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if not name.startswith(_PREFIX):
        return None
    from snugfit_transformers._source import source_for

    return source_for(name.removeprefix(_PREFIX))


@hookimpl
def snugfit_checkpoint_conversions(model: Any, keys: Sequence[str]) -> Any:
    if not isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        return None
    from snugfit_transformers._checkpoints import conversions

    return conversions(model, keys)
