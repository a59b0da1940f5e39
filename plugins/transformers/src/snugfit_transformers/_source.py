"""A model with random weights, made from the configuration of a Hub repository or a folder."""

from typing import Any

import torch
import transformers

from snugfit import SnugfitError
from snugfit.plugin import ModelSource
from snugfit_transformers._inputs import inputs_for


def source_for(name: str) -> ModelSource:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise SnugfitError(
            f"The configuration of hf:{name} cannot be read: {cause} "
            "Give a repository on the Hub, or a folder with a config.json."
        ) from error
    cls = _model_class(name, config)

    def build() -> torch.nn.Module:
        model: torch.nn.Module = cls(config)
        # Rotary tables are float32 buffers in a model of any precision, so only parameters are cast.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)
        return model.eval()

    dtype = config.dtype or torch.float32
    sizes, make_inputs = inputs_for(cls, config, dtype)
    return ModelSource(build=build, sizes=sizes, make_inputs=make_inputs)


def _model_class(name: str, config: Any) -> Any:
    """The class that was saved, with its head: the logits are often the largest tensor."""
    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            return getattr(transformers, architecture)
    if type(config) not in transformers.MODEL_MAPPING:
        raise SnugfitError(f"transformers {transformers.__version__} has no model class for hf:{name}.")
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found
