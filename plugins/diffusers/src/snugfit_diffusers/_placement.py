"""The two ways to fit a pipeline: all that it keeps on the device, or only each component's activations."""

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

import snugfit
from snugfit import BudgetError, SnugfitError
from snugfit_diffusers._components import Redirect, SharedRedirect, modules_of, other_offloading, redirect_of


class Activations:
    """The weights stay where they are. The components are fitted only while the fitted pipeline runs."""

    device = None

    def __init__(self, pipeline: Any, options: Mapping[str, Any]) -> None:
        self.options, self._lock, self._fitted = options, threading.RLock(), dict[nn.Module, Any]()
        _refuse_shared(pipeline)

    def call(self, pipeline: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._lock, ExitStack() as stack:
            _refuse_shared(pipeline)
            self._fitted = {
                each: self._fitted[each] if each in self._fitted else snugfit.fit(each, **self.options)
                for each in modules_of(pipeline).values()
            }
            for redirect in (Redirect(*pair) for pair in self._fitted.items()):
                redirect.attach()
                stack.callback(redirect.detach)
            return run(*args, **kwargs)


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
        if modules != self._modules or not all(each.is_attached for each in self._redirects):
            if cause := other_offloading(pipeline):
                raise SnugfitError(
                    f"snugfit places a pipeline's weights itself, but {cause}. Use one or the other: load "
                    "the pipeline on the CPU, and call snugfit.fit in place of diffusers' offloading."
                )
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
            states = [(each, each.get_state()) for each in _generators_in([*args, *kwargs.values()])]
            try:
                with self.models:
                    return run(*args, **kwargs)
            except BudgetError as error:
                refusal = error.with_traceback(None)  # Its frames hold the call's tensors.
            try:
                self._rehearse(pipeline, run, args, kwargs, refusal)
            finally:
                for generator, state in states:
                    generator.set_state(state)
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
