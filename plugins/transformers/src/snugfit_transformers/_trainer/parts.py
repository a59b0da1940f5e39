"""Fits a trainer's models and its steps together, and puts the fitted models in their places."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

import snugfit
from snugfit_transformers._trainer.options import activation_options, check_trainer, device_options, is_ours

# These are never trained, even if they were left in training mode.
_HELPERS = ("ref_model", "reward_funcs", "reward_model", "teacher_model")


@dataclass(frozen=True)
class Parts:
    model: nn.Module
    loss: Callable[..., Any]
    prediction: Callable[..., Any]
    makes_no_logits: bool
    """The trainer's loss is one of TRL's, which takes a few numbers for each token from the model."""
    clipping_norm: float | None
    """By which the optimizer's step clips. None if that is left to the trainer."""


def fit_parts(trainer: Any, options: Mapping[str, Any]) -> Parts:
    check_trainer(trainer, options)
    whole, helpers = device_options(trainer, options), dict(_helpers(trainer))
    members = [trainer._snugfit_loss, trainer._snugfit_prediction, trainer.model, *helpers.values()]
    loss, prediction, model, *fitted = snugfit.fit(members, **whole or activation_options(options))
    for place, each in zip(helpers, fitted, strict=True):
        place(each.requires_grad_(False) if whole else each)
    if trainer.model_wrapped is trainer.model:
        trainer.model_wrapped = model
    else:
        trainer.model_wrapped.module = model
    trainer.model = model
    return Parts(model, loss, prediction, _makes_no_logits(trainer), (whole or {}).get("max_grad_norm"))


def _makes_no_logits(trainer: Any) -> bool:
    author = next(cls for cls in type(trainer).__mro__ if "compute_loss" in vars(cls) and not is_ours(cls))
    has_own_loss = trainer.label_smoother is not None or callable(trainer.compute_loss_func)
    return author.__module__.startswith("trl.") and not has_own_loss


def _helpers(trainer: Any) -> Iterator[tuple[Callable[[nn.Module], None], nn.Module]]:
    """The models that it only runs, each with a function that puts another in its place."""
    own = set(map(id, trainer.model.parameters()))
    groups = getattr(trainer.optimizer, "param_groups", ())
    own.update(id(each) for group in groups for each in group["params"])
    for name, value in list(vars(trainer).items()):
        is_list = isinstance(value, list) and name in _HELPERS
        for at, each in enumerate(value if is_list else [value]):
            if isinstance(each, nn.Module) and (name in _HELPERS or not each.training):
                weights = set(map(id, each.parameters()))
                if weights and weights.isdisjoint(own):
                    yield partial(value.__setitem__, at) if is_list else partial(setattr, trainer, name), each
