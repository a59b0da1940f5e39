"""The two ways to fit a pipeline: all that it keeps on the device, or only its activations."""

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

import snugfit
from snugfit import BudgetError, SnugfitError
from snugfit_diffusers._casting import Casts
from snugfit_diffusers._components import Redirect, SharedRedirect, modules_of, other_offloading, redirect_of

_CODING = ("encode", "decode")


class _Runner(nn.Module):
    """A fitted method that gets no tensor fits each module that it calls, within what those have left."""

    def run(self, function: Callable[[], Any]) -> Any:
        return function()


class _Coder(nn.Module):
    """Makes a VAE's `encode` and `decode` calls of a module, so that each is planned whole."""

    def __init__(self, vae: nn.Module) -> None:
        super().__init__()
        self.vae = vae
        self.encode, self.decode = (functools.partial(self, name) for name in _CODING)

    def forward(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.vae, method)(*args, **kwargs)


class Activations:
    """The weights stay where they are. The components are fitted only while the fitted pipeline runs."""

    device = None

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        _refuse_shared(pipeline)
        self.options, self._lock, self._casts = options, threading.RLock(), Casts()
        runner = type(type(pipeline).__name__, (_Runner,), {})()  # A report shows the name.
        self._fitted, self._coders = snugfit.fit(runner, **options), dict[nn.Module, _Coder]()

    def call(self, pipeline: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock, ExitStack() as stack:
            _refuse_shared(pipeline)
            modules = modules_of(pipeline).values()
            self._coders = {each: self._coders.get(each) or _Coder(each) for each in modules}
            for module, coder in self._coders.items():
                (redirect := Redirect(module, coder, _CODING)).attach()
                stack.callback(redirect.detach)
            self._casts.find(modules)
            with self._casts.lent():
                return self._fitted.run(lambda: run(*args, **kwargs))


def _refuse_shared(pipeline: Any) -> None:
    if any(map(redirect_of, modules_of(pipeline).values())):
        raise SnugfitError(
            "The pipeline's components have a device_budget already. Give all the options to one call of "
            "snugfit.fit, or undo that with pipe.remove_all_hooks()."
        )


class WholeDevice:
    """The components take turns on the device, and rest on the host as plain modules."""

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        self.options, self._lock, self._redirects = options, threading.RLock(), list[SharedRedirect]()
        self.device: torch.device | None = None
        self.models: Any = {}
        self._modules: dict[str, nn.Module] | None = None
        self._take(pipeline)

    @property
    def is_in_charge(self) -> bool:
        return any(each.is_attached for each in self._redirects)

    def _take(self, pipeline: Any) -> None:
        """Components may have been replaced since the last call, or fitted for another pipeline."""
        modules = modules_of(pipeline)
        if cause := other_offloading(pipeline):
            raise SnugfitError(
                f"snugfit places a pipeline's weights itself, but {cause}. Use one or the other: load the "
                "pipeline on the CPU, and call snugfit.fit in place of diffusers' offloading."
            )
        if modules != self._modules or not all(each.is_attached for each in self._redirects):
            earlier = list(filter(None, map(redirect_of, modules.values())))
            self.device = self.device or next((each.execution_device for each in earlier), None)
            for each in {*earlier, *(own for own in self._redirects if own.is_attached)}:
                each.release()
            try:
                if modules != self._modules:
                    self._fit(modules)
            except BaseException:
                for each in earlier:
                    each.attach()
                raise
        for each in self._redirects:
            each.attach()

    def _fit(self, modules: dict[str, nn.Module]) -> None:
        device = self.device if self.options["device"] is None else self.options["device"]
        self.models = snugfit.fit(modules, **{**self.options, "device": device})
        self._modules, self.device = modules, self.models.device
        names = {module: name for name, module in modules.items()}
        self._redirects = [
            SharedRedirect(x, self.models, name, self.models.device) for x, name in names.items()
        ]

    def call(self, pipeline: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock:
            self._take(pipeline)
            # As arrays, they are outside the budget where the CPU is the device.
            states = [(x, x.get_state().numpy().copy()) for x in _generators_in([*args, *kwargs.values()])]
            try:
                with self.models:
                    return run(*args, **kwargs)
            except BudgetError as error:
                refusal = error.with_traceback(None)  # Its frames hold the call's tensors.
            try:
                self._rehearse(pipeline, run, args, kwargs, refusal)
            finally:
                for generator, state in states:
                    generator.set_state(torch.from_numpy(state))
            raise refusal

    def _rehearse(self, pipeline: Any, run: Any, args: Any, kwargs: Any, refusal: BudgetError) -> None:
        """One component has been refused, but a later one may need more. Callbacks must not see the zeros."""
        quiet = {name: each for name, each in kwargs.items() if not (callable(each) and "callback" in name)}
        bar = getattr(pipeline, "_progress_bar_config", {})
        pipeline.set_progress_bar_config(disable=True)
        try:
            self.models.check(functools.partial(run, *args, **quiet))
        except BudgetError as error:
            raise error from refusal
        except Exception as error:  # The pipeline's own code may not bear zeros.
            refusal.add_note(f"Later components may need more. They could not be planned: {error!r}")
        finally:
            pipeline.set_progress_bar_config(**bar)


def _generators_in(values: list[Any]) -> list[torch.Generator]:
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, torch.Generator)]
