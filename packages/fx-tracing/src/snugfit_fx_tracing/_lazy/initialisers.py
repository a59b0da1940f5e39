"""Recipes for a model built under `torch.device("meta")`: its initialisers run, recorded, on a stand-in."""

import inspect
from typing import Any

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger
from snugfit_fx_tracing._lazy.recipes import InitRecipe, StorageContents, ViewLayout
from snugfit_fx_tracing._lazy.recorder import recording

_ADVICE = "Build the model inside LazyInitContext, which records its constructor"
UNFILLED = f"is on the meta device, and no initialiser of the model fills it. {_ADVICE}"
_DONE_FLAG = "_is_hf_initialized"
"""Transformers skips a module that has it."""


def initial_recipes(model: nn.Module) -> dict[int, InitRecipe]:
    """By the `id` of each meta parameter and buffer. The recipe of one that nothing fills has a problem."""
    twins: dict[nn.Module, nn.Module] = {}
    with private.unobserved():
        _stand_in(model, twins)
    for module, twin in twins.items():  # Children first, as in a constructor.
        try:
            with torch.device("cpu"), torch.no_grad(), recording():
                _initialise(twin)
        except Exception as error:
            name = next(name for name, each in model.named_modules() if each is module) or "the model"
            raise SnugfitError(f"The initialiser of {name} failed: {error!r}. {_ADVICE}.") from error
    recipes: dict[int, InitRecipe] = {}
    with private.unobserved():
        for module in model.modules():
            filled = private.own_tensors(twins[module])
            for name, tensor in private.own_tensors(module).items():
                # Of tied tensors, the first that was filled counts: a head takes its embedding's values.
                known = recipes.get(id(tensor))
                if private.meta_storage(tensor) is not None and (known is None or known.problem):
                    recipes[id(tensor)] = _recipe(tensor, filled.get(name))
    return recipes


def _recipe(tensor: torch.Tensor, filled: torch.Tensor | None) -> InitRecipe:
    result = _blank(tensor)
    if filled is not None and filled.shape == tensor.shape:
        filled = filled if filled.is_meta else ledger.constant(filled)
        ledger.notice_writes([filled])
        ledger.assign(result, ledger.recipe_of(filled))
    return ledger.recipe_of(result)


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(tensor, device="meta", layout=torch.strided)
    ledger.set_contents(blank, StorageContents.lost(UNFILLED, ViewLayout.of(blank).storage_bytes))
    return nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank


def _stand_in(value: Any, twins: dict[nn.Module, nn.Module], started: dict[int, Any] | None = None) -> Any:
    """A copy of the modules, containers and tensors under `value`, with no tensor tied to another."""
    started = {} if started is None else started
    if id(value) in started:
        return started[id(value)]
    if isinstance(value, torch.Tensor):
        return value if private.has_dispatch(value) else _blank(value)
    if isinstance(value, nn.Module):
        twin = started[id(value)] = object.__new__(type(value))
        state = {name: each for name, each in vars(value).items() if name != _DONE_FLAG}
        vars(twin).update({name: _stand_in(each, twins, started) for name, each in state.items()})
        twins[value] = twin
        return twin
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        copy = started[id(value)] = value.copy()
        for key, each in value.items():
            copy[key] = _stand_in(each, twins, started)
        return copy
    if type(value) in (list, tuple, set):
        return type(value)(_stand_in(each, twins, started) for each in value)
    return value


def _initialise(module: Any) -> None:
    """A module's own defaults come first, since a model's scheme need not cover every tensor."""
    for name in ("reset_parameters", "_reset_parameters"):
        if _accepts(module, name):
            getattr(module, name)()
            break
    if _accepts(module, "initialize_weights"):
        module.initialize_weights()
    elif _accepts(module, "_init_weights"):
        module._init_weights()
    elif _accepts(module, "_init_weights", module):
        module.apply(module._init_weights)


def _accepts(module: nn.Module, name: str, *args: Any) -> bool:
    # Looked up on the class: a wrapper's `__getattr__` would run its child's initialiser twice.
    if not hasattr(type(module), name):
        return False
    try:
        inspect.signature(getattr(module, name)).bind(*args)
    except TypeError:
        return False
    return True
