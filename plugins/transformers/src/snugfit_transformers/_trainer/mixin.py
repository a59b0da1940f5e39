"""What a fitted trainer does differently. It is mixed in before the trainer's own class.

The parts are fitted as training or evaluation starts, as only then are the model and the optimizer final.

A loss is fitted whole, from the batch to the number, so logits that only it reads are never all there. TRL's
losses make no logits, and read many values as they go, so for those only the models' calls are fitted.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snugfit import SnugfitError
from snugfit_transformers._trainer.options import check_options, check_trainer, clipping_norm, may_own_device
from snugfit_transformers._trainer.parts import Parts, fit_parts

_Trainer: Any = Any if TYPE_CHECKING else object


class Fitted(_Trainer):  # type: ignore[misc]
    _snugfit_options: Mapping[str, Any]
    _snugfit_parts: Parts | None = None
    _snugfit_is_fitting = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Only a fitted class gets here. Its models stay where they are, as they may exceed the device."""
        self._snugfit_is_building = True
        super().__init__(*args, **kwargs)
        self._snugfit_is_building, self.accelerator.device_placement = False, True
        _adopt(self, self._snugfit_options)

    def _snugfit_keeps_models_away(self) -> bool:
        return vars(self).get("_snugfit_is_building", False) and may_own_device(
            self.args, self._snugfit_options
        )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.device_placement &= not self._snugfit_keeps_models_away()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not may_own_device(self.args, self._snugfit_options):
            super()._move_model_to_device(model, device)

    def _snugfit_fit(self) -> Parts:
        parts = self._snugfit_parts
        if parts is None or parts.model is not self.model:
            self._snugfit_is_fitting = True
            try:
                parts = self._snugfit_parts = fit_parts(self, self._snugfit_options)
            finally:
                self._snugfit_is_fitting = False
        _stop_checkpointing(self.model)
        return parts

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self.is_in_train and not self._snugfit_is_fitting:
            self._snugfit_fit()
        return optimizer

    def get_train_dataloader(self) -> Any:
        """All the batches of an accumulation would wait on the device. A step moves its own there anyway."""
        places = self.accelerator.device_placement and not may_own_device(self.args, self._snugfit_options)
        with _replaced(self.accelerator, "device_placement", places):
            return super().get_train_dataloader()

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._snugfit_fit()
        self._snugfit_reduce = self.preprocess_logits_for_metrics
        with _replaced(self, "preprocess_logits_for_metrics", None):
            return super().evaluation_loop(*args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        parts = self._snugfit_parts
        if parts is None or parts.makes_no_logits:
            with _reference_first(self, inputs):
                return super().compute_loss(model, inputs, *args, **kwargs)
        if isinstance(model, DistributedDataParallel) and model.module is parts.model:
            with _replaced(model, "module", _Running(parts.model, parts.loss)):
                return model(inputs, *args, **kwargs)
        if model is parts.model:
            return parts.loss(inputs, *args, **kwargs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _snugfit_loss(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(self.model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Within `evaluation_loop` it also reduces the logits, so that those need not be whole either."""
        parts, reduce = self._snugfit_parts, vars(self).get("_snugfit_reduce")
        reduce = None if self.preprocess_logits_for_metrics else reduce
        generates = getattr(self.args, "predict_with_generate", False) and not prediction_loss_only
        reduces = reduce is not None and not prediction_loss_only
        if parts is None or generates or (parts.makes_no_logits and not reduces):
            return _reduced(
                super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs), reduce
            )
        with torch.no_grad():
            return parts.prediction(
                reduce, self._prepare_inputs(inputs), prediction_loss_only, *args, **kwargs
            )

    def _snugfit_prediction(self, reduce: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
        return _reduced(super().prediction_step(self.model, *args, **kwargs), reduce)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return self._snugfit_coming_norm() if _step_clips(self) else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and _step_clips(self):
            return self._snugfit_coming_norm()
        return super()._get_grad_norm(model, grad_norm=grad_norm)

    def _snugfit_coming_norm(self) -> torch.Tensor:
        """It is filled in by the step, before the trainer logs it. A step that is skipped leaves NaN."""
        norm, optimizer = torch.tensor(torch.nan, device="cpu"), self.optimizer.optimizer
        if earlier := vars(self).get("_snugfit_hook"):
            earlier.remove()
        self._snugfit_hook = optimizer.register_step_post_hook(lambda *_: norm.fill_(optimizer.grad_norm))
        return norm

    def compute_ref_log_probs(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """TRL calls it while the trainer is built, if the reference's results are computed ahead."""
        is_own, is_reference = model is self.model, model is self.ref_model
        self._snugfit_fit()
        model = self.model if is_own else self.ref_model if is_reference else model
        return super().compute_ref_log_probs(model, *args, **kwargs)


class _Running(nn.Module):
    """Takes the model's place in `DistributedDataParallel`, which must see the call that makes the loss."""

    def __init__(self, model: nn.Module, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, loss


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _reference_first(trainer: Any, inputs: Any) -> Iterator[None]:
    """DPO would run its reference while the policy's activations wait, and those may fill the budget."""
    is_dpo = any(cls.__module__ == "trl.trainer.dpo_trainer" for cls in type(trainer).__mro__)
    if not is_dpo or trainer.precompute_ref_logps:
        yield
        return
    found = trainer.compute_ref_log_probs(trainer.ref_model or trainer.model, inputs)
    inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = found
    with _replaced(trainer, "precompute_ref_logps", True):
        yield


def _reduced(prediction: tuple[Any, Any, Any], reduce: Callable[..., Any] | None) -> tuple[Any, Any, Any]:
    loss, logits, labels = prediction
    return loss, logits if reduce is None or logits is None else reduce(logits, labels), labels


def _step_clips(trainer: Any) -> bool:
    norm = trainer._snugfit_parts.clipping_norm
    if norm not in (None, clipping_norm(trainer.args)):
        raise SnugfitError(
            f"max_grad_norm was changed to {trainer.args.max_grad_norm} after the trainer first ran, and its "
            f"optimizer clips at {norm}. Make a new trainer."
        )
    return norm is not None


def _stop_checkpointing(model: Any) -> None:
    """A plan chooses what to recompute, and a step that fits without is faster."""
    for kind in ("activation", "gradient"):
        if hasattr(model, f"is_{kind}_checkpointing"):
            if getattr(model, f"is_{kind}_checkpointing"):
                getattr(model, f"{kind}_checkpointing_disable")()
                model.disable_input_require_grads()  # Only checkpoints over frozen weights need those.
            return


def _adopt(trainer: Any, options: Mapping[str, Any]) -> None:
    """The trainer has its own places for these two."""
    if options["optimizer"] is not None:
        trainer.optimizer = options["optimizer"]
    if options["max_grad_norm"] is not None:
        trainer.args.max_grad_norm = options["max_grad_norm"]


@functools.cache
def _mixed(cls: type) -> type:
    return (
        cls if issubclass(cls, Fitted) else type(cls.__name__, (Fitted, cls), {"__module__": cls.__module__})
    )


def fit_trainer(target: Any, options: Mapping[str, Any]) -> Any:
    """An instance is changed in place. A class gives a subclass whose instances are fitted."""
    check_options(options)
    if isinstance(target, type):
        members = {"__module__": target.__module__, "_snugfit_options": options}
        return type(target.__name__, (_mixed(target),), members)
    check_trainer(target, options)
    if vars(target).get("_snugfit_options") != options:
        target.__class__ = _mixed(target.__class__)
        target._snugfit_options, target._snugfit_parts = options, None
        _adopt(target, options)
    return target
