"""The names that `--optimizer` and `--quantise` take. Nothing here imports torch until one is made."""

from collections.abc import Mapping
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from snugfit import SnugfitError
from snugfit.internal.plugins import manager
from snugfit.plugin import OptimizerSource, Quantisation

T = TypeVar("T")

FUSED = ("adamw", "adam", "sgd")
"""Offloading has kernels of its own for these."""
ONE_AT_A_TIME = ("adafactor", "muon")
"""On a card, torch's others make the temporaries of all weights at once."""
MATRICES_ONLY = ("muon",)
_TORCHS: dict[str, tuple[str, dict[str, float]]] = {
    "AdamW": ("AdamW", {}),
    "Adam": ("Adam", {}),
    "SGD": ("SGD with momentum", {"momentum": 0.9}),
    "Adafactor": ("Adafactor", {}),
    "Muon": ("Muon", {}),
    "RMSprop": ("RMSprop", {}),
    "Adagrad": ("Adagrad", {}),
}
_BITS = {"4": "nf4", "4bit": "nf4", "8": "int8", "8bit": "int8"}


def _make(name: str, options: Mapping[str, float], weights: Any) -> Any:
    return getattr(import_module("torch.optim"), name)(weights, **options)


@cache
def _of_torch() -> dict[str, OptimizerSource]:
    return {
        name.lower(): OptimizerSource(
            label=label,
            make=partial(_make, name, options),
            code=f"torch.optim.{name}({{}}{''.join(f', {key}={x}' for key, x in options.items())})",
        )
        for name, (label, options) in _TORCHS.items()
    }


def _merged(answers: list[Mapping[str, T]]) -> dict[str, T]:
    return {name: each for answer in reversed(answers) for name, each in answer.items()}


def optimizers() -> dict[str, OptimizerSource]:
    return _merged(manager().hook.snugfit_optimizers()) | _of_torch()


def quantisations() -> dict[str, Quantisation]:
    return _merged(manager().hook.snugfit_quantisations())


def checked_optimizer(given: str) -> str:
    name = _plain(given)
    if name == "none" or name in _of_torch() or name in optimizers():
        return name
    names = ", ".join([*dict.fromkeys([*_of_torch(), *optimizers()]), "none"])
    raise SnugfitError(f"Unknown --optimizer {given!r}. Choose from {names}.{_hint(name.endswith('8bit'))}")


def checked_quantisation(given: str) -> str:
    name, known = _BITS.get(_plain(given), _plain(given)), quantisations()
    if name == "none" or name in known:
        return name
    names = ", ".join([*known, "none"])
    raise SnugfitError(f"Unknown --quantise {given!r}. Choose from {names}.{_hint(True)}")


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _hint(is_wanted: bool) -> str:
    if not is_wanted or quantisations():
        return ""
    return " The plugin snugfit-bitsandbytes adds more: `pip install ./plugins/bitsandbytes` in a clone."
