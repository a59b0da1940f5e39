"""Finds what a pipeline gives each of its models, by running it with models that compute nothing."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.modeling_outputs import Transformer2DModelOutput

DENOISERS = ("transformer", "unet", "transformer_2")
STEPS = 2
"""Two, as a pipeline may change to another denoiser on the way."""


@dataclass
class Calls:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    count: int = 0


class _Decoding(Exception):
    """The rest of the pipeline is not needed."""


def with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return type(value)(**{key: with_tensors(each, change) for key, each in value.items()})
    return type(value)(with_tensors(x, change) for x in value) if type(value) in (list, tuple) else value


class Rehearsal:
    def __init__(self, pipeline: Any) -> None:
        """The pipeline's models are on the meta device, and are no longer usable afterwards."""
        self._pipeline, self._encoded = pipeline, dict[str, Any]()
        self._calls, self._known = dict[str, Calls](), dict[str, dict[str, Calls]]()
        pipeline.set_progress_bar_config(disable=True)
        for name, module in pipeline.components.items():
            if isinstance(module, torch.nn.Module):
                # As under accelerate's offloading, the pipeline then makes its own tensors there.
                vars(module)["_hf_hook"] = SimpleNamespace(execution_device=torch.device("cpu"))
                method = "decode" if name == "vae" else "forward"
                vars(module)[method] = partial(self._answer, name, module, getattr(module, method))
                if name not in (*DENOISERS, "vae"):
                    _run_like_layers_once(module)

    def calls(self, options: Mapping[str, Any]) -> dict[str, Calls]:
        """By component, for those that run up to the decoding of the latents."""
        if (key := repr(options)) not in self._known:
            self._calls = {}
            same_rng = torch.random.fork_rng(devices=[])
            with torch.device("cpu"), same_rng, _one_thread(), quietly(), suppress(_Decoding):
                self._pipeline(**options, num_inference_steps=STEPS)
            self._known[key] = self._calls
        return self._known[key]

    def _answer(self, name: str, module: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._calls.setdefault(name, Calls(args, kwargs)).count += 1
        if name == "vae":
            raise _Decoding
        given = inspect.signature(method).bind(*args, **kwargs)
        if name in DENOISERS:
            noise = _noise_for(next(iter(given.arguments.values())), module.config)
            return Transformer2DModelOutput(noise) if kwargs.get("return_dict", True) else (noise,)
        given.arguments.pop("attention_mask", None)  # A model reads its values, and the shapes do without.
        args, kwargs = with_tensors((given.args, given.kwargs), lambda each: each.to("meta"))
        if (key := repr((name, args, kwargs))) not in self._encoded:
            result = method(*args, **kwargs)
            self._encoded[key] = with_tensors(result, lambda each: torch.zeros_like(each, device="cpu"))
        return self._encoded[key]


def _run_like_layers_once(model: torch.nn.Module) -> None:
    """Only shapes are wanted of it, and a layer takes 20 ms on the meta device."""
    known: dict[Any, Any] = {}

    def once(kind: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = kind, repr(with_tensors((args, kwargs), lambda each: (each.shape, each.dtype)))
        if key not in known:
            known[key] = forward(*args, **kwargs)
        return known[key]

    for layers in (each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
        for layer in layers:
            kind = id(layers), type(layer), *(each.shape for each in layer.parameters())
            vars(layer)["forward"] = partial(once, kind, layer.forward)


def _noise_for(latents: torch.Tensor, config: Any) -> torch.Tensor:
    """It has their shape, but for the channels, which are the second axis or, if packed, the last."""
    shape, axis = list(latents.shape), -1 if latents.ndim == 3 else 1
    if shape[axis] == config.get("in_channels"):
        shape[axis] = config.get("out_channels") or shape[axis]
    return latents.new_zeros(shape)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Threads that wait between a scheduler's small operators took four times the CPU time for a video."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def quietly() -> Iterator[None]:
    """The libraries' advice about running a pipeline is of no use where none runs."""
    logs: list[Any] = [diffusers.utils.logging, transformers.utils.logging]
    before = [(each.get_verbosity(), each.is_progress_bar_enabled()) for each in logs]
    for each in logs:
        each.set_verbosity_error()
        each.disable_progress_bar()
    try:
        yield
    finally:
        for each, (level, has_bars) in zip(logs, before, strict=True):
            each.set_verbosity(level)
            if has_bars:
                each.enable_progress_bar()
