"""Finds the plain tensors that a model's weights are made of, and every attribute that holds one.

A wrapper subclass is made of its inner tensors. A plugin names the scales that lie beside packed codes.
"""

import sys
from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit.internal.calls import dispatches_itself, first_answer
from snugfit.plugin import QuantisedLayer


class Spot(NamedTuple):
    owner: Any
    attribute: str

    @classmethod
    def at(cls, root: Any, path: str) -> "Spot":
        *steps, last = path.split(".")
        return cls(reduce(lambda owner, step: getattr(owner, step, None), steps, root), last)

    def get(self) -> Any:
        return getattr(self.owner, self.attribute, None)

    def set(self, value: Any) -> None:
        """A module would register a parameter."""
        object.__setattr__(self.owner, self.attribute, value)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Of tensors that say all there is to its value. A DTensor's are only this rank's part."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    is_flattenable = dispatches_itself(type(tensor)) and hasattr(tensor, "__tensor_flatten__")
    return is_flattenable and not isinstance(tensor, sharded) and not tensor.is_nested


def inner_names(wrapper: Any) -> list[str]:
    return list(wrapper.__tensor_flatten__()[0])


def in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """With the permutation that leads back. A kernel may insist on codes that are stored by column."""
    axes = range(tensor.ndim)
    order = list(axes) if tensor.is_contiguous() else sorted(axes, key=tensor.stride, reverse=True)
    return tensor.detach().permute(order), sorted(axes, key=order.__getitem__)


class Holdings:
    """Making one changes nothing. Everything is by its full name."""

    def __init__(self, model: nn.Module, trains: bool) -> None:
        self.parameters: dict[str, Any] = dict(model.named_parameters())
        self._names = {id(each): name for name, each in self.parameters.items()}
        self.parts: dict[str, torch.Tensor] = {}
        """The weights that are no parameters."""
        self.spots: dict[str, list[Spot]] = defaultdict(list)
        """The plain attributes that hold each weight."""
        self.wrappers: list[torch.Tensor] = []
        self.packed: set[str] = set()
        """The parameters that are quantised."""
        self.casts: dict[str, torch.dtype] = {}
        self.settings: list[tuple[Spot, Any]] = []
        self.refusals: dict[str, str] = {}
        self.kept: dict[str, nn.Parameter] = {}
        """Frozen ones that change their dtype with the input. They stay on the device, as buffers do."""
        self._trains, self._seen = trains, dict[tuple[int, str], str]()
        for name, each in self.parameters.items():
            if is_wrapper(each):
                self.packed.add(name)
                self._add_wrapper(name, each)
        for path, module in model.named_modules():
            if layer := first_answer("snugfit_quantised_layer", module=module):
                self._add_layer(f"{path}." if path else "", module, layer)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """All that can be offloaded."""
        whole = self.parameters.items()
        return {
            name: each for name, each in whole if name not in self.kept and not is_wrapper(each)
        } | self.parts

    @property
    def tensors(self) -> list[torch.Tensor]:
        """All that takes memory."""
        return [*self.weights.values(), *self.kept.values()]

    def _add_wrapper(self, path: str, wrapper: torch.Tensor) -> None:
        if (id(wrapper), "") not in self._seen:
            self._seen[id(wrapper), ""] = path
            self.wrappers.append(wrapper)
        for attribute in inner_names(wrapper):
            name, inner = f"{path}.{attribute}", getattr(wrapper, attribute)
            if is_wrapper(inner):
                self._add_wrapper(name, inner)
            else:
                self._add(name, {name: Spot(wrapper, attribute)})

    def _add_layer(self, prefix: str, module: nn.Module, layer: QuantisedLayer) -> None:
        own = {
            name: self._names[id(each)]
            for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        found: dict[str, dict[str, Spot]] = defaultdict(dict)
        for path, name in layer.tensors.items():
            if path in own:
                self.packed.add(own[path])
            elif (spot := Spot.at(module, path)).owner is not None:
                found[own.get(name, prefix + name)][prefix + path] = spot
        for name, spots in found.items():
            if name in self.parameters or any(spot.get() is not None for spot in spots.values()):
                self._add(name, spots)
        for name, dtype in ((own[name], dtype) for name, dtype in layer.casts.items() if name in own):
            if dtype is not None:
                self.casts[name] = dtype
            elif not (self._trains and self.parameters[name].requires_grad):
                self.kept[name] = self.parameters[name]
        self.settings += [(Spot.at(module, path), value) for path, value in layer.settings.items()]
        if layer.refusal:
            self.refusals[prefix.rstrip(".") or type(module).__name__] = layer.refusal

    def _add(self, name: str, spots: dict[str, Spot]) -> None:
        """Tied layers lead to the same attributes, which keep their first name."""
        keys = {(id(spot.owner), spot.attribute): spot for spot in spots.values()}
        name = next((self._seen[key] for key in keys if key in self._seen), name)
        self.spots[name] += [spot for key, spot in keys.items() if key not in self._seen]
        self._seen.update(dict.fromkeys(keys, name))
        if name not in self.parameters:
            values = (spot.get() for spot in self.spots[name])
            self.parts[name] = next(each for each in values if each is not None)
