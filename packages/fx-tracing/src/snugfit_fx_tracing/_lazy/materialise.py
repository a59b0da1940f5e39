"""Gives the meta tensors of a model their values, in place, one storage at a time."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn

from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger, shards, tripwires
from snugfit_fx_tracing._lazy.recipes import InitRecipe, StorageContents, replay
from snugfit_fx_tracing._lazy.values import recipes_of, refuse

_ATTRIBUTE_DEPTH = 4
"""Enough for a dict of lists in a helper object, without touring the process through a logger."""


def materialise(model: nn.Module, device: torch.device) -> None:
    groups = _by_storage(model)
    with private.unobserved():
        while groups:  # Popped, so that real tensors inside recipes are freed on the way.
            _fill(groups.pop(), device)
    for module in model.modules():
        vars(module).pop(tripwires.MARK, None)


def _by_storage(model: nn.Module) -> list[list[tuple[torch.Tensor, InitRecipe]]]:
    """Everything is checked here, before anything changes."""
    found = {id(slot.tensor): (slot.tensor, recipe) for slot, recipe in recipes_of(model).items()}
    seen = {id(module) for module in model.modules()} | set(found)
    attributes = {
        name: tensor
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if key != tripwires.MARK
        for name, tensor in _recorded_in(f"{path}.{key}".lstrip("."), value, seen, _ATTRIBUTE_DEPTH)
    }
    ledger.notice_writes(attributes.values())
    with private.unobserved():
        recipes = {name: ledger.recipe_of(tensor) for name, tensor in attributes.items()}
    refuse({name: recipe.problem for name, recipe in recipes.items()})
    groups: dict[StorageContents, list[tuple[torch.Tensor, InitRecipe]]] = {}
    for tensor, recipe in (*found.values(), *zip(attributes.values(), recipes.values(), strict=True)):
        groups.setdefault(recipe.contents, []).append((tensor, recipe))
    return list(groups.values())[::-1]


def _recorded_in(name: str, value: Any, seen: set[int], depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    if isinstance(value, torch.Tensor):
        seen.add(id(value))
        # With no record, a module's own constant is refused. What lies deeper may be a library's scratch.
        constant = depth == _ATTRIBUTE_DEPTH and private.meta_storage(value) is not None and value.is_leaf
        if constant or ledger.entry_of(value):
            yield name, value
    elif depth:
        if isinstance(value, dict):
            parts = [(f"{name}[{key!r}]", each) for key, each in value.items()]
        elif isinstance(value, list | tuple | set):
            parts = [(f"{name}[{at}]", each) for at, each in enumerate(value)]
        else:
            parts = [(f"{name}.{key}", each) for key, each in getattr(value, "__dict__", {}).items()]
        for part, each in parts:
            yield from _recorded_in(part, each, seen, depth - 1)


def _fill(group: list[tuple[torch.Tensor, InitRecipe]], device: torch.device) -> None:
    """The tensors of a group share a storage, and go on sharing it."""
    storage, moved = replay(group[0][1].contents), None
    for tensor, recipe in group:
        value = recipe.layout.over(storage)
        if private.local_shard(tensor) is not None:
            value = shards.shard_of(value, tensor)
        elif device.type != "cpu":
            moved = storage.to(device=device) if moved is None else moved
            value = recipe.layout.over(moved)
        private.become(tensor, value)
