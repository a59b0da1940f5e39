"""Ends offloading: the model and its optimizer become plain again, on the CPU."""

from typing import Any

import torch
from torch import nn

from snugfit.internal.devices import CPU
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.resident import move, unfreeze
from snugfit_elixir_chunk._offload.takeover import is_absent


def release(runtime: OffloadRuntime, optimizer: Any) -> None:
    """All ranks call it together. For a moment the host holds the state twice."""
    with torch.inference_mode(False):
        state = None if optimizer is None else optimizer.state_dict()
        gradients = [
            (each, each.grad.to(CPU, copy=True))
            for each in runtime.parameters.values()
            if each.requires_grad and each.grad is not None
        ]
        for give_back in runtime.returns:
            give_back()
        move(runtime.model, None, CPU)
        for parameter, gradient in gradients:
            parameter.grad = gradient.to(parameter.dtype)
        if optimizer is not None:
            optimizer.__class__ = type(optimizer).__bases__[1]
            del optimizer._runtime, optimizer._members
            optimizer.load_state_dict(state)


class ModelAsGiven:
    """How a model stood before its first call."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._was_absent = model, is_absent(model)
        self._home = next((each.device for each in model.parameters() if not each.is_meta), CPU)
        self._trained = [each for each in model.parameters() if each.requires_grad]
        self._buffer_dtypes = [each.dtype for each in model.buffers()]

    def obstacle(self, runtime: OffloadRuntime) -> str | None:
        """Why `release` would not give back the model that there was."""
        if runtime.engine.ranks.size > 1:
            return "ranks share it"
        if self._was_absent:
            return "its weights were on the meta device"
        weights = (each for bundle in runtime.engine.bundles for each in bundle.weights)
        is_rounded = any(each.bundle.master.dtype.itemsize < each.given_dtype.itemsize for each in weights)
        if is_rounded or self._buffer_dtypes != [each.dtype for each in self._model.buffers()]:
            return "its frozen tensors have been cast"
        return None

    def restore(self, optimizer: Any) -> None:
        move(self._model, optimizer, self._home)
        unfreeze(self._trained)
