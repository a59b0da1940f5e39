"""The hooks that this package answers."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from snugfit.plugin import ModelSource, hookimpl

_PREFIX = "hf:"
_OPERATORS = "snugfit_transformers"
_CONTEXTS = {
    "transformers.trainer": "Trainer",
    "transformers.trainer_callback": "TrainerState",
    "accelerate.accelerator": "Accelerator",
}


def _imported(module: str, name: str) -> Any:
    """The class, or one that nothing is an instance of. Whoever has such an object has imported it."""
    return getattr(sys.modules.get(module), name, ())


@hookimpl
def snugfit_model_source(name: str) -> ModelSource | None:
    if not name.startswith(_PREFIX):
        return None
    from snugfit_transformers._source import source_for

    return source_for(name.removeprefix(_PREFIX))


@hookimpl
def snugfit_checkpoint_conversions(model: Any, keys: Sequence[str]) -> Any:
    if not isinstance(model, _imported("transformers.modeling_utils", "PreTrainedModel")):
        return None
    from snugfit_transformers._checkpoints import conversions

    return conversions(model, keys)


@hookimpl
def snugfit_fit_object(target: object, options: Mapping[str, Any]) -> Any:
    cls = target if isinstance(target, type) else type(target)
    if not issubclass(cls, _imported("transformers.trainer", "Trainer")):
        return None
    from snugfit_transformers._trainer.mixin import fit_trainer

    return fit_trainer(target, options)


@hookimpl
def snugfit_context_types() -> list[type]:
    return [cls for place in _CONTEXTS.items() if (cls := _imported(*place))]


@hookimpl
def snugfit_traced_function(function: type) -> type | None:
    if function is not _imported("trl.kernels.chunked_logprob", "ChunkedLogProbFunction"):
        return None
    from snugfit_transformers._trl_head import by_operators

    return by_operators(function)


@hookimpl
def snugfit_axis_rules(call: Any) -> Any:
    if call.op.namespace != _OPERATORS:
        return None
    from snugfit_transformers._trl_head import axes

    return axes(call)


@hookimpl
def snugfit_cost(call: Any, rates: Any) -> Any:
    if call.op.namespace != _OPERATORS:
        return None
    from snugfit_transformers._trl_head import cost

    return cost(call, rates)
