"""diffusers' layerwise casting, with no change to the weights.

Its hooks cast a layer's weights in place before its call, and back after it. A trace cannot follow that, and
an offloaded weight keeps its dtype. Here the layer is lent cast copies, which are activations like any other.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def hooks_of(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


class Casts:
    """It keeps each layer's function from call to call, as a new one would need a new trace."""

    def __init__(self) -> None:
        self._known = dict[nn.Module, functools.partial[nn.Module]]()

    def find(self, models: Iterable[nn.Module]) -> None:
        known, self._known = self._known, {}
        for layer in (each for model in models for each in model.modules()):
            if (hook := hooks_of(layer).get("layerwise_casting")) is None or any(layer.children()):
                continue
            stored = dict(layer.named_parameters())
            if all(each.dtype == hook.storage_dtype for each in stored.values()):
                old = known.get(layer)
                is_same = old and list(map(id, old.args[1].values())) == list(map(id, stored.values()))
                self._known[layer] = old if old and is_same else functools.partial(_lend, layer, stored)

    @contextmanager
    def lent(self) -> Iterator[None]:
        for layer, lend in self._known.items():
            vars(layer)["to"] = lend
        try:
            yield
        finally:
            for layer, lend in self._known.items():
                vars(layer).pop("to", None)
                layer._parameters.update(lend.args[1])  # A call that raised has not put them back.


def _lend(layer: nn.Module, stored: dict[str, Any], *, dtype: torch.dtype, non_blocking: bool) -> nn.Module:
    for name, weight in stored.items():
        layer._parameters[name] = weight if weight.dtype == dtype else weight.to(dtype)
    return layer
