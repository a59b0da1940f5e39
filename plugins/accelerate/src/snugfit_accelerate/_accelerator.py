"""Has an `Accelerator` fit the models that it prepares."""

from collections.abc import Mapping
from typing import Any

import torch

import snugfit
from snugfit_accelerate._prepared import has_whole_device

_DATA_PARALLEL = ("NO", "MULTI_CPU", "MULTI_GPU")
_TOGETHER = "Pass the models and their optimizer to one call: accelerator.prepare(model, optimizer, ...)."


def fit_accelerator(accelerator: Any, options: Mapping[str, Any]) -> Any:
    _check(accelerator, options)
    probe = torch.nn.ParameterList([torch.zeros(0)])  # A wrong option is refused now, and not by `prepare`.
    optimizer = torch.optim.SGD(probe.parameters()) if has_whole_device(options) else None
    snugfit.fit(probe, **{**options, "optimizer": optimizer})
    for name in WholeDevice.methods:
        vars(accelerator).pop(name, None)
    preparer = (WholeDevice if has_whole_device(options) else Activations)(accelerator, options)
    vars(accelerator).update({name: getattr(preparer, name) for name in preparer.methods})
    return accelerator


def _check(accelerator: Any, options: Mapping[str, Any]) -> None:
    if options["optimizer"] is not None or options["device"] is not None:
        raise ValueError(
            "An Accelerator chooses the device, and its prepare is given the optimizer. Leave both out of "
            'snugfit.fit, and pass a device_budget, which may be "auto".'
        )
    if accelerator._models or accelerator._optimizers:
        raise snugfit.SnugfitError(
            "This Accelerator has prepared a model or an optimizer already. Fit it before prepare."
        )
    kind, parallelism = accelerator.distributed_type.value, accelerator.parallelism_config
    is_split = parallelism is not None and parallelism.non_data_parallel_size > 1
    if kind not in _DATA_PARALLEL or is_split or accelerator.mixed_precision == "fp8":
        found = kind if kind not in _DATA_PARALLEL else "a parallelism_config" if is_split else "fp8"
        raise snugfit.SnugfitError(
            f"snugfit fits an Accelerator on one device or with plain data parallelism, but this one uses "
            f"{found}. Turn that off. With a device_budget, snugfit shards the state over the ranks itself."
        )
    if accelerator.state.dynamo_plugin.backend.value != "NO":
        raise snugfit.SnugfitError(
            "This Accelerator has a dynamo_backend. Turn it off, and give snugfit.fit compile=True instead."
        )


def _is_new(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not getattr(value, "_is_accelerate_prepared", False)


class Activations:
    """Each model gets the budget. It lies inside DDP, and outside accelerate's autocast and its casts."""

    methods: tuple[str, ...] = ("prepare_model",)

    def __init__(self, accelerator: Any, options: Mapping[str, Any]) -> None:
        self._accelerator, self._plain, self._options = accelerator, type(accelerator), dict(options)

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        is_new = _is_new(model, torch.nn.Module)
        prepared = self._plain.prepare_model(self._accelerator, model, *args, **kwargs)
        if not is_new:
            return prepared
        fitted = snugfit.fit(prepared, **self._options)
        self._accelerator._models[-1] = fitted if prepared is model else fitted.module
        return fitted


class WholeDevice(Activations):
    """The models of one `prepare` share the device. They are neither moved to it nor wrapped in DDP."""

    methods = ("prepare", "prepare_model", "prepare_optimizer", "load_state")
    _optimizer: torch.optim.Optimizer | None = None

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = list({id(each): each for each in args if _is_new(each, torch.nn.Module)}.values())
        optimizers = [each for each in args if _is_new(each, torch.optim.Optimizer)]
        fitted = dict(zip(map(id, models), self._fit(models, optimizers), strict=True)) if models else {}
        args = tuple(fitted.get(id(each), each) for each in args)
        return self._plain.prepare(self._accelerator, *args, device_placement=device_placement)

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_new(model, torch.nn.Module):
            return self._fit([model], [])[0]
        return self._plain.prepare_model(self._accelerator, model, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if _is_new(optimizer, torch.optim.Optimizer) and optimizer is not self._optimizer:
            raise snugfit.SnugfitError(
                f"A device_budget covers the optimizer, but it was prepared without its model. {_TOGETHER}"
            )
        self._optimizer = None
        return self._plain.prepare_optimizer(self._accelerator, optimizer, device_placement=False)

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        """With several GPUs, accelerate would read the whole checkpoint onto each."""
        return self._plain.load_state(self._accelerator, *args, **{"map_location": "cpu", **kwargs})

    def _fit(self, models: list[Any], optimizers: list[Any]) -> tuple[Any, ...]:
        accelerator = self._accelerator
        if accelerator._models:
            raise snugfit.SnugfitError(
                f"The device_budget has gone to the models of an earlier call. {_TOGETHER}"
            )
        if optimizers[1:]:
            raise snugfit.SnugfitError(
                f"A device_budget covers one optimizer, but prepare was given {len(optimizers)}. "
                "Use one with several parameter groups, or give snugfit.fit only a budget."
            )
        self._optimizer = next(iter(optimizers), None)
        options = {**self._options, "device": accelerator.device, "optimizer": self._optimizer}
        fitted = snugfit.fit(models, **options) if models[1:] else (snugfit.fit(models[0], **options),)
        for model in models:  # In evaluation mode it only adds autocast.
            self._plain.prepare_model(accelerator, model, device_placement=False, evaluation_mode=True)
        accelerator._models[:] = fitted
        return tuple(fitted)
