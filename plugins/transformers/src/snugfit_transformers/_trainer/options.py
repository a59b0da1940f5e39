"""What `fit`'s options mean for a trainer, and which of a trainer's set-ups cannot be fitted."""

import math
from collections.abc import Mapping
from typing import Any

from snugfit import SnugfitError

_SHARDING = "gathers the weights itself, where snugfit cannot count them. Use one or the other."


def check_options(options: Mapping[str, Any]) -> None:
    if options["outputs"] is not None:
        raise TypeError("A trainer needs no outputs=. snugfit leaves out whatever the trainer does not read.")


def check_trainer(trainer: Any, options: Mapping[str, Any]) -> None:
    args, device = trainer.args, options["device"]
    refusals = {
        f"DeepSpeed {_SHARDING}": trainer.is_deepspeed_enabled,
        f"FSDP {_SHARDING}": trainer.is_fsdp_enabled,
        "It would use nn.DataParallel, whose replicas have no budget. Launch with torchrun, or choose one "
        "GPU with CUDA_VISIBLE_DEVICES.": args.n_gpu > 1,
        "Its torch_compile=True would trace snugfit itself. Pass compile=True to snugfit.fit instead.": (
            args.torch_compile
        ),
        "A device_map spreads its model over several devices. Load the model with device_map=None.": (
            len(set((getattr(trainer.model, "hf_device_map", None) or {}).values())) > 1
        ),
        f"It runs on {args.device}, not on {device}. TrainingArguments chooses the device.": (
            device is not None and not _is_same_device(device, args.device)
        ),
        "In several processes it takes a budget for activations, as in snugfit.fit(trainer, '8GiB'), and no "
        "device_budget, device or dtype.": args.world_size > 1 and _asks_for_device(options),
    }
    for reason in (reason for reason, applies in refusals.items() if applies):
        raise SnugfitError(f"snugfit cannot fit this {type(trainer).__name__}. {reason}")


def _is_same_device(given: Any, own: Any) -> bool:
    given = type(own)(given)
    return bool(given.type == own.type and given.index in (None, own.index or 0))


def _asks_for_device(options: Mapping[str, Any]) -> bool:
    return any(options[name] is not None for name in ("device_budget", "device", "dtype"))


def may_own_device(args: Any, options: Mapping[str, Any]) -> bool:
    """With no budget at all, it is the whole device's, as a trainer has an optimizer."""
    is_default = options["budget"] == "auto" and args.world_size == 1 and args.device.type in ("cpu", "cuda")
    return _asks_for_device(options) or is_default


def device_options(trainer: Any, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """For `fit`, if snugfit is to answer for the whole device. It makes the trainer's optimizer."""
    trains = trainer.train_dataset is not None or trainer.is_in_train
    if not (may_own_device(trainer.args, options) if trains else _asks_for_device(options)):
        return None
    optimizer = trainer.create_optimizer() if trains else None
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer  # type: ignore[union-attr]
    is_own, is_whole = _compare_weights(trainer.model, optimizer)
    if not (is_own or _asks_for_device(options)):  # Such as one that updates each layer in the backward pass.
        return None
    norm = clipping_norm(trainer.args) if optimizer and is_whole and _clips_plainly(trainer) else None
    return {**options, "device": trainer.args.device, "optimizer": optimizer, "max_grad_norm": norm}


def _compare_weights(model: Any, optimizer: Any) -> tuple[bool, bool]:
    """Whether the optimizer has only weights of the model, and whether it has all that learn."""
    given = {id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]}
    learning = {id(each) for each in model.parameters() if each.requires_grad}
    return given <= set(map(id, model.parameters())), learning <= given


def _clips_plainly(trainer: Any) -> bool:
    """Then the optimizer's step can do it, which is much faster for gradients that are offloaded."""
    methods = (name for cls in type(trainer).__mro__ if not is_ours(cls) for name in vars(cls))
    watchers = (type(each).on_pre_optimizer_step for each in trainer.callback_handler.callbacks)
    return sum(name in ("_clip_grad_norm", "_get_grad_norm") for name in methods) == 2 and all(
        each.__qualname__.startswith("TrainerCallback.") for each in watchers
    )


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("snugfit_transformers.")


def activation_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, "optimizer": None, "max_grad_norm": None}


def clipping_norm(args: Any) -> float:
    """A trainer that does not clip still logs the norm."""
    return args.max_grad_norm if (args.max_grad_norm or 0) > 0 else math.inf
