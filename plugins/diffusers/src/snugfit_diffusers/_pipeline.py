"""The fitted pipeline: an instance of the pipeline's own class that shares all of its attributes."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

import snugfit
from snugfit_diffusers._components import other_offloading
from snugfit_diffusers._placement import Activations, WholeDevice

_REFUSED = {
    "optimizer": "A pipeline is fitted for inference. To train its denoiser, fit that module.",
    "max_grad_norm": "A pipeline is fitted for inference. To train its denoiser, fit that module.",
    "dtype": "Load it in that dtype, or call pipe.to(dtype) first.",
    "outputs": "Its own output_type says what it returns.",
}


def fit_pipeline(pipeline: Any, options: Mapping[str, Any]) -> Any:
    pipeline = getattr(pipeline, "_snugfit_plain", pipeline)
    is_whole = options["device_budget"] is not None or options["device"] is not None
    for name, advice in _REFUSED.items():
        if options[name] is not None and (is_whole or name != "outputs"):
            raise ValueError(f"snugfit.fit takes no {name} for a {type(pipeline).__name__}. {advice}")
    if not is_whole and (options["outputs"] is not None or other_offloading(pipeline)):
        return None  # It is then fitted as any callable is, module by module.
    fitted: Any = object.__new__(_fitted_class(type(pipeline)))  # type: ignore[arg-type]
    placement = (WholeDevice if is_whole else Activations)(pipeline, dict(options))
    for name, value in (("__dict__", vars(pipeline)), ("_snugfit_plain", pipeline), ("_snugfit", placement)):
        object.__setattr__(fitted, name, value)
    return fitted


@functools.cache
def _fitted_class(plain: Any) -> type:
    """It has the plain class's name, which `save_pretrained` writes and `AutoPipeline` looks up."""

    class Fitted(plain):  # type: ignore[misc]
        __slots__ = ("_snugfit", "_snugfit_plain")

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            """Class methods, such as `from_pretrained`, make a plain pipeline."""
            return plain(*args, **kwargs)

        @functools.wraps(plain.__call__)
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._snugfit.call(self, functools.partial(plain.__call__, self), args, kwargs)

        @property
        def device(self) -> torch.device:
            is_placed = self._snugfit.device is not None and self._snugfit.is_in_charge
            return self._snugfit.device if is_placed else super().device  # type: ignore[no-any-return]

        def plan(self, *args: Any, **kwargs: Any) -> Any:
            """What can be planned of the call as one graph, which ends where the pipeline reads a value."""
            if self._snugfit.device is not None:
                raise snugfit.SnugfitError("Each component of a pipeline is planned by its first call.")
            whole = snugfit.fit(functools.partial(self._snugfit_plain), **self._snugfit.options)
            return whole.plan(*args, **kwargs)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return functools.partial(snugfit.fit, **self._snugfit.options), (self._snugfit_plain,)

    Fitted.__name__, Fitted.__qualname__ = plain.__name__, plain.__qualname__
    Fitted.__module__, Fitted.__doc__ = plain.__module__, plain.__doc__
    return Fitted
