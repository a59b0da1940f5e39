"""Ends offloading: the model and its optimizer become plain again, on the CPU."""

from typing import Any

import torch

from snugfit.internal.devices import CPU
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.resident import move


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
