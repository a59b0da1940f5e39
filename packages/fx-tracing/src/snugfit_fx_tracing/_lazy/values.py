"""Finds the recipe of each meta tensor of a model, or refuses the model by the names of those with none."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger, shards, tripwires
from snugfit_fx_tracing._lazy.initialisers import initial_recipes
from snugfit_fx_tracing._lazy.recipes import InitRecipe

_NAMES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Slot:
    """One place where a model holds a parameter or a buffer. A tied tensor has several."""

    name: str
    module: nn.Module
    attribute: str
    tensor: torch.Tensor


def slots(model: nn.Module) -> Iterator[Slot]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}.")
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in private.own_tensors(module).items():
            yield Slot(f"{path}.{attribute}".lstrip("."), module, attribute, tensor)


def meta_slots(model: nn.Module) -> list[Slot]:
    return [slot for slot in slots(model) if private.is_meta(slot.tensor)]


def whole_tensors(model: nn.Module) -> dict[Slot, torch.Tensor]:
    """The plain meta tensor behind each meta slot: for a DTensor, the one that it was cut from."""
    storages = private.fully_sharded_storages(model)

    def whole(slot: Slot) -> torch.Tensor | None:
        if private.local_shard(slot.tensor) is not None:
            return shards.original(slot.module, slot.attribute, slot.tensor, storages)
        return slot.tensor if private.meta_storage(slot.tensor) is not None else None

    found = {slot: whole(slot) for slot in meta_slots(model)}
    refuse({slot.name: shards.why_not(slot.tensor) for slot, tensor in found.items() if tensor is None})
    return {slot: tensor for slot, tensor in found.items() if tensor is not None}


def was_recorded(model: nn.Module) -> bool:
    """If so, its initialisers are no substitute for a lost recipe: they would give other values."""
    marked = any(tripwires.MARK in vars(module) for module in model.modules())
    return marked or any(ledger.entry_of(slot.tensor) for slot in slots(model))


def recipes_of(model: nn.Module) -> dict[Slot, InitRecipe]:
    """For every meta slot, or a `SnugfitError`."""
    plain = whole_tensors(model)
    ledger.notice_writes(plain.values())
    if plain and not was_recorded(model):
        initial = initial_recipes(model)
        recipes = {slot: initial[id(whole)] for slot, whole in plain.items()}
    else:
        with private.unobserved():
            recipes = {slot: ledger.recipe_of(whole) for slot, whole in plain.items()}
    refuse({slot.name: recipe.problem for slot, recipe in recipes.items()})
    return recipes


def lazy_values(model: nn.Module) -> dict[str, Callable[[], torch.Tensor]]:
    """Tied tensors appear once, under the name that `named_parameters` or `named_buffers` gives them."""
    sharded = [slot.name for slot in meta_slots(model) if private.local_shard(slot.tensor) is not None]
    refuse(dict.fromkeys(sharded, "is a DTensor. Materialise it with LazyInitContext.lazy_init_parameters"))
    recipes = {slot.name: recipe for slot, recipe in recipes_of(model).items()}
    for module in model.modules():
        tripwires.drop_former_parameters(module)
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    return {name: recipes[name] for name in names if name in recipes}


def refuse(problems: Mapping[str, str | None]) -> None:
    """Each problem completes a sentence that begins with a name."""
    names: dict[str, list[str]] = {}
    for name, problem in problems.items():
        if problem:
            names.setdefault(problem, []).append(name)
    lines = [
        f"{first} {problem}." + (f" The same goes for {listed(rest)}." if rest else "")
        for problem, (first, *rest) in names.items()
    ]
    if lines:
        more = [f"There are {len(lines) - _NAMES_SHOWN} more problems."] * (len(lines) > _NAMES_SHOWN)
        raise SnugfitError("\n".join(lines[:_NAMES_SHOWN] + more))


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
