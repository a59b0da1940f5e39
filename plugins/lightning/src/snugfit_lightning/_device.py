"""With a device budget: keeps Lightning from moving the state, and hands snugfit the trainer's optimizer."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

import snugfit
from snugfit_lightning import _metrics
from snugfit_lightning._calls import Calls, fit_plainly
from snugfit_lightning._hiding import replaced

_CONVERSIONS = ("to", "cpu", "cuda", "half", "bfloat16", "float", "double")


class DeviceCalls(Calls):
    steps_have_own_window = False

    def __init__(self, module: Any, base: Any, options: Mapping[str, Any]) -> None:
        self._given = {**options, **({"max_grad_norm": None} if options["optimizer"] is None else {})}
        """What `fitted` was made with. The optimizer, and so the clipping, may come only with a trainer."""
        super().__init__(module, base, self._given)
        self.options = dict(options)
        self._device = None if options["device"] is None else _concrete(options["device"])
        self._run = ExitStack()
        """Undoes what is changed for one run of a trainer."""
        self._trainer: Any = None

    def attach(self, trainer: Any) -> None:
        super().attach(trainer)
        if self.options["outputs"] is not None:
            raise snugfit.SnugfitError(
                "outputs cannot go with a device_budget under a trainer. The steps compute only what "
                "they return or log, so leave it out."
            )
        asked, found = self.options["device"], trainer.strategy.root_device
        if asked is not None and not _allows(torch.device(asked), found):
            raise snugfit.SnugfitError(
                f"snugfit.fit was given device={asked!r}, but the trainer computes on {found}. "
                "Leave device out, and choose it with the trainer's accelerator and devices."
            )
        if trainer.state.fn == "fit":
            # Callbacks may copy the module, and a new optimizer is about to be made.
            self.fitted.release_device()
        self._run.close()
        self._trainer, strategy = trainer, trainer.strategy
        self._run.callback(setattr, self, "_trainer", None)
        ours = {"load_optimizer_state_dict": _load_optimizers, "configure_ddp": lambda strategy: None}
        changes = [
            (vars(strategy), name, partial(self._for_this_module, strategy, getattr(strategy, name), own))
            for name, own in ours.items()
            if hasattr(strategy, name)
        ]
        self._run.enter_context(replaced(changes))

    def _for_this_module(self, strategy: Any, original: Any, own: Any, /, *args: Any) -> Any:
        """After an error the trainer may be given another module."""
        is_ours = vars(strategy.lightning_module) is vars(self.module)
        return own(strategy, *args) if is_ours else original(*args)

    def prepare(self) -> None:
        wanted = {**self._given, "device": self._device}
        trainer = self._trainer
        if trainer is not None and trainer.state.fn == "fit" and trainer.optimizers:
            wanted |= {"optimizer": self._optimizer_of(trainer), "max_grad_norm": self._norm_of(trainer)}
        if wanted != self._given:
            self.fitted.release_device()
            self.windows[0], self._given = fit_plainly(self.module, wanted), wanted

    def _optimizer_of(self, trainer: Any) -> Any:
        optimizer, *others = trainer.optimizers
        if others:
            raise snugfit.SnugfitError(
                f"A device_budget covers one optimizer, but configure_optimizers returned {len(others) + 1}. "
                "Use one with several parameter groups, or give snugfit.fit only a budget."
            )
        if self.options["optimizer"] not in (None, optimizer):
            raise snugfit.SnugfitError(
                "snugfit.fit was given an optimizer, but configure_optimizers returned another. "
                "Leave optimizer out: snugfit takes the trainer's."
            )
        return optimizer

    def _norm_of(self, trainer: Any) -> float | None:
        """The trainer's own clipping would fetch each gradient twice, so snugfit's step does it instead."""
        if self.options["max_grad_norm"] is not None or not self.module.automatic_optimization:
            return self.options["max_grad_norm"]  # type: ignore[no-any-return]
        hooks = (getattr(self.module, name) for name in ("configure_gradient_clipping", "clip_gradients"))
        is_stock = all(getattr(each, "__func__", None) in vars(self.base).values() for each in hooks)
        by_norm = trainer.gradient_clip_algorithm in (None, "norm") and (trainer.gradient_clip_val or 0) > 0
        return float(trainer.gradient_clip_val) if is_stock and by_norm else None

    def hook(self, name: str) -> Callable[..., Any] | None:
        if name in _CONVERSIONS:
            return partial(self._convert, name)
        hooks = {
            "configure_gradient_clipping": self._clip,
            "optimizer_step": self._step,
            "teardown": self._end,
        }
        return hooks.get(name)

    def _clip(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._given["max_grad_norm"] == self.options["max_grad_norm"]:
            method(*args, **kwargs)

    def _step(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.prepare()  # snugfit must know the optimizer before a step of it begins.
        return method(*args, **kwargs)

    def _end(self, method: Any, /, *args: Any, **kwargs: Any) -> None:
        self._run.close()
        method(*args, **kwargs)

    def _convert(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A new dtype is applied. A device only says where to compute, and the weights go there as needed."""
        if name == "cpu" and self._trainer is not None:  # Lightning's teardown. Later calls need the state.
            return self.module
        weights = [each.dtype for each in self.module.parameters() if each.is_floating_point()]
        device, dtype = _asked_by(name, [*args, *kwargs.values()])
        if dtype is not None and any(each != dtype for each in weights):
            self.fitted.release_device()
            method(dtype) if name == "to" else method()
        if device is not None:
            self._compute_on(_concrete(device))
        return self.module

    def _compute_on(self, device: torch.device) -> None:
        if self._device not in (None, device):
            self.fitted.release_device()
        self._device = device
        for part in self.module.modules():
            if isinstance(part, self.base):
                part._device = device
            elif _metrics.is_metric(part):  # Its state is not among its buffers.
                part._apply(partial(_unless_weight, {*map(id, part.parameters())}, device))


def _asked_by(name: str, arguments: list[Any]) -> tuple[Any, torch.dtype | None]:
    """The device and the dtype, of a call of `to` or its kind."""
    if any(isinstance(each, torch.memory_format) for each in arguments):
        raise snugfit.SnugfitError("With a device_budget, choose the memory_format before snugfit.fit.")
    if arguments and isinstance(arguments[0], torch.Tensor):
        return arguments[0].device, arguments[0].dtype
    device = next((each for each in arguments if type(each) in (torch.device, str, int)), None)
    if name in ("cpu", "cuda"):
        return name if device is None else device, None
    dtypes = (each for each in arguments if isinstance(each, torch.dtype))
    return device, next(dtypes, None) if name == "to" else getattr(torch, name)


def _unless_weight(weights: set[int], device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if id(tensor) in weights else tensor.to(device)


def _concrete(device: Any) -> torch.device:
    found = torch.device(device)
    is_open = found.type == "cuda" and found.index is None and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_open else found


def _allows(asked: torch.device, found: torch.device) -> bool:
    return asked.type == found.type and asked.index in (None, found.index or 0)


def _load_optimizers(strategy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Lightning would also move all of the state to the device."""
    for optimizer, state in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False):
        optimizer.load_state_dict(state)
