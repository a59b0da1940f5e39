"""The models of timm and torchvision, by their names there. Neither library is required until it is named."""

import difflib
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.plugin import ModelSource

_CLIP_FRAMES = 16


def from_timm(name: str) -> ModelSource:
    timm = _library("timm")
    if not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # The architecture exists, but not with that tag.
        raise _unknown("timm", name, timm.list_models(pretrained=True)) from None
    channels, height, width = config.input_size if config else (3, 224, 224)
    build = partial(timm.create_model, name)
    load = partial(build, pretrained=True) if config and config.has_weights else None
    return _images(build, channels, {"height": height, "width": width}, load)


def from_torchvision(name: str) -> ModelSource:
    models = _library("torchvision").models
    if name.lower() not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    builder = models.get_model_builder(name)
    # Segmentation and detection models would download a pretrained backbone.
    options = (
        {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    )
    transform = models.get_model_weights(name).DEFAULT.transforms()
    crop = list(getattr(transform, "crop_size", None) or getattr(transform, "resize_size", None) or [224])
    sizes = {"height": crop[0], "width": crop[-1]}
    if name.lower() in models.list_models(module=models.video):
        sizes = {"frames": _CLIP_FRAMES, **sizes}
    return _images(lambda: _built(builder, options), 3, sizes, None)


def _built(builder: Callable[..., torch.nn.Module], options: Mapping[str, Any]) -> torch.nn.Module:
    device = torch.get_default_device()
    try:
        return builder(**options)
    except (NotImplementedError, RuntimeError):
        if device.type != "meta":
            raise
    with torch.device("cpu"):  # Some constructors compute their widths with tensors, and read them.
        return builder(**options).to(device)


def _images(
    build: Callable[[], torch.nn.Module],
    channels: int,
    sizes: Mapping[str, int],
    load: Callable[[], torch.nn.Module] | None,
) -> ModelSource:
    def make_inputs(chosen: Mapping[str, int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (torch.randn(chosen["batch"], channels, *(chosen[name] for name in sizes)),), {}

    # Many of these take one resolution only, so the batch is what grows by default.
    return ModelSource(
        build=build, sizes={"batch": 1, **sizes}, make_inputs=make_inputs, length="batch", load=load
    )


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SnugfitError(
            f"A {name}: model needs the {name} library, which cannot be imported ({error}). "
            f"Run `pip install {name}`."
        ) from error


def _unknown(library: str, name: str, known: Sequence[str]) -> SnugfitError:
    longer = [each for each in known if name and each.startswith(name)]
    close = longer[:3] or difflib.get_close_matches(name, known, n=3)
    listing = "timm.list_models()" if library == "timm" else "torchvision.models.list_models()"
    hint = f"Did you mean {' or '.join(f'{library}:{each}' for each in close)}? " if close else ""
    return SnugfitError(f"{library} has no model named {name!r}. {hint}`{listing}` gives all its names.")
