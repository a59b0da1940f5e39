"""A pipeline from a Hub repository or a folder, for the command. No weights are read."""

import inspect
import json
import math
import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.modeling_utils import no_init_weights
from torch import nn

from snugfit import SnugfitError
from snugfit.plugin import ModelSetup, ModelSource
from snugfit_diffusers._folder import classes_in, folder_of, warn_of_quantised
from snugfit_diffusers._rehearsal import DENOISERS, STEPS, Rehearsal, quietly, with_tensors

# A pipeline's files do not say what it should run in, and few would fit in float32.
_DTYPE = torch.bfloat16
_ARGUMENTS = {"height": "height", "width": "width", "frames": "num_frames"}
_PICTURES = ("image", "video", "control_image")
# Every VAE and patch size divides this.
_PIXELS_A_STEP = 64
# A VAE that decodes frame by frame needs no more for later ones than for its third.
_FRAMES_DECODED = 3


def source_for(name: str) -> ModelSource:
    """Its denoiser, with the text encoders and the VAE as the `others`."""
    name = os.path.expanduser(name)
    folder = folder_of(name)
    cls, classes = classes_in(folder, name)
    parameters = inspect.signature(cls.__call__).parameters
    models = {part: each for part, each in classes.items() if each and issubclass(each, nn.Module)}
    with quietly():
        with torch.device("meta"):
            given = {part: _built(each, folder / part) for part, each in models.items()}
        absent = {part: None for part, each in classes.items() if each is None}
        pipeline = cls.from_pretrained(folder, **given, **absent)
    warn_of_quantised(folder, models)
    rehearsal, sizes = Rehearsal(pipeline), {"batch": 1, **_sizes_of(pipeline, parameters)}

    def calls(chosen: Mapping[str, int]) -> Any:
        options = {_ARGUMENTS[key]: size for key, size in chosen.items() if key in _ARGUMENTS}
        return rehearsal.calls({"prompt": ["a photograph"] * chosen["batch"], **options})

    def source(part: str) -> ModelSource:
        def make_inputs(chosen: Mapping[str, int]) -> Any:
            made, device = calls(chosen)[part], torch.get_default_device()
            return with_tensors((made.args, made.kwargs), lambda each: each.to(device))

        first, build = calls(sizes)[part], partial(_built, models[part], folder / part)
        steps = parameters["num_inference_steps"].default or 50
        count = first.count * steps // STEPS if part in DENOISERS else first.count
        if part == "vae" and _is_framewise(given[part], first.args[0]):
            count = math.ceil(first.args[0].shape[2] / _FRAMES_DECODED)
        made = (lambda: _Decoder(build())) if part == "vae" else build
        return ModelSource(build=made, sizes=sizes, make_inputs=make_inputs, length="height", calls=count)

    try:
        called = calls(sizes)
    except Exception as error:
        if not any(key in parameters for key in _PICTURES):
            raise
        raise SnugfitError(
            f"diffusers:{name} is a {cls.__name__}, which did not run from a prompt alone: {error!r}. If it "
            "needs a picture or a video too, name the pipeline that does not, or a factory of its denoiser."
        ) from error
    parts = {part: source(part) for part in called}
    denoiser = next((each for each in DENOISERS if each in parts), None)
    if denoiser is None or "vae" not in parts:
        raise SnugfitError(f"diffusers:{name} has no transformer or unet, and VAE, that run from a prompt.")
    main, is_video = parts.pop(denoiser), "frames" in sizes
    return replace(
        main,
        length="frames" if is_video else "height,width",
        size_step=1 if is_video else _PIXELS_A_STEP,
        others=parts,
        adapt=_quantise,
        code=partial(_code, name, denoiser),
    )


def _built(cls: Any, folder: Path) -> nn.Module:
    if issubclass(cls, diffusers.ModelMixin):
        with no_init_weights() if torch.get_default_device().type == "meta" else nullcontext():
            model: nn.Module = cls.from_config(cls.load_config(folder))
        nn.Module.to(model, _DTYPE)
        return model.eval()
    config = cls.config_class.from_pretrained(folder)
    encoder: nn.Module = cls._from_config(config, dtype=_DTYPE, attn_implementation=None)  # No Hub kernel.
    return encoder.eval()


def _sizes_of(pipeline: Any, parameters: Mapping[str, inspect.Parameter]) -> dict[str, int]:
    """The call's defaults. Where that is None, it is what the denoiser was trained on."""
    denoiser = next(filter(None, (getattr(pipeline, each, None) for each in DENOISERS)), None)
    config = denoiser.config if denoiser is not None else {}
    scale = getattr(pipeline, "vae_scale_factor", None) or getattr(pipeline, "vae_scale_factor_spatial", 8)
    side = getattr(pipeline, "default_sample_size", None) or config.get("sample_size")
    side = side if isinstance(side, int) else 64
    usual = {key: config.get(f"sample_{key}", side) * scale for key in ("height", "width")}
    usual["frames"] = config.get("sample_frames", 17)
    return {
        key: parameters[own].default or usual[key] for key, own in _ARGUMENTS.items() if own in parameters
    }


def _is_framewise(vae: Any, latents: torch.Tensor) -> bool:
    """Such a VAE keeps a cache of the frames before."""
    return hasattr(vae, "clear_cache") and latents.ndim == 5 and latents.shape[2] > _FRAMES_DECODED


class _Decoder(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_framewise(self.vae, latents):
            return self.vae.decode(latents, *args, **kwargs)
        start = self.vae.decode(latents[:, :, :_FRAMES_DECODED], *args, **kwargs)[0]
        # The first latent is one frame. The whole video is joined, and then clamped.
        each = (start.shape[2] - 1) // (_FRAMES_DECODED - 1)
        frames = 1 + each * (latents.shape[2] - 1)
        return start[:, :, :1].repeat(1, 1, frames, 1, 1).clamp(-1, 1)


def _quantise(model: Any, setup: ModelSetup) -> None:
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, layer in list(model.named_modules()):
        if setup.quantisation and type(layer) is nn.Linear and kept.isdisjoint(name.split(".")):
            model.set_submodule(name, setup.quantisation.stand_in(layer))


def _code(name: str, denoiser: str, setup: ModelSetup) -> list[str]:
    is_renamed = tuple(map(int, diffusers.__version__.split(".")[:2])) >= (0, 43)
    options, lines = [json.dumps(name), f"{'dtype' if is_renamed else 'torch_dtype'}={setup.dtype}"], []
    if setup.quantisation is not None:
        lines = [
            f"quantised = diffusers.{setup.quantisation.code.format(dtype=setup.dtype)}",
            f'config = diffusers.PipelineQuantizationConfig(quant_mapping={{"{denoiser}": quantised}})',
        ]
        options += ["quantization_config=config"]
    return [*lines, f"pipe = diffusers.DiffusionPipeline.from_pretrained({', '.join(options)})"]
