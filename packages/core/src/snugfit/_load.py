"""`snugfit.load_safetensors`."""

import os
import warnings
from pathlib import Path
from typing import TypeVar

import torch

from snugfit._call.call import check_module
from snugfit._errors import SnugfitWarning
from snugfit._registry import ask

M = TypeVar("M", bound=torch.nn.Module)


def load_safetensors(model: M, path: str | os.PathLike[str], *, strict: bool = True) -> M:
    """Points a model on the meta device at its weights, and returns it.

    `fit` with a `device_budget`, a `device` or an `optimizer` then reads them one at a time, each to where it
    will live. Tensors that are real already are read now. `path` is a .safetensors file, an
    `*.index.json`, or a folder with either. It must stay as it is.

    A `SnugfitError` names what is missing, left over, misshapen or damaged, and nothing changes. With
    `strict=False`, a missing tensor keeps its initial value, with a warning, and those left over are ignored.

    One name is enough for tied weights, and `base_model_prefix` may be missing on either side. Non-persistent
    buffers keep their initial values. An index may have at most 128 MiB and 32 levels of nesting.
    """
    check_module(model)
    for message in ask("snugfit_load_safetensors", model=model, path=Path(path), strict=bool(strict)):
        warnings.warn(message, SnugfitWarning, stacklevel=2)
    return model
