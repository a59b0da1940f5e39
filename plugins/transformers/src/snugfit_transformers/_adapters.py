"""LoRA and quantised weights: stand-ins for the command to trace, and the lines that make the real ones.

The stand-ins spare it the seconds that importing peft and bitsandbytes takes, and neither need be installed.
"""

import json
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from snugfit import SnugfitError
from snugfit.plugin import ModelSetup

TRAINER_NOTE = (
    "With a Trainer or one of TRL's, load the model likewise, and call snugfit.fit(trainer).train()."
)


class _Lora(nn.Module):
    """As peft's layer computes, with adapters in float32 and no dropout."""

    def __init__(self, layer: Any, rank: int) -> None:
        super().__init__()
        (columns, rows), device = _features(layer), layer.weight.device
        self.base_layer, self.scaling = layer, 8 / rank
        self.lora_A = nn.Linear(columns, rank, bias=False, device=device, dtype=torch.float32)
        self.lora_B = nn.Linear(rank, rows, bias=False, device=device, dtype=torch.float32)

    @property
    def weight(self) -> Any:
        return self.base_layer.weight

    def forward(self, x: torch.Tensor) -> Any:
        result = self.base_layer(x)
        return (result + self.lora_B(self.lora_A(x.float())) * self.scaling).to(result.dtype)


def adapt(model: Any, setup: ModelSetup) -> None:
    layers = dict(_linear_layers(model))
    if not layers:
        raise SnugfitError(f"{type(model).__name__} has no linear layers to quantise or to give adapters.")
    model.requires_grad_(False)
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, layer in layers.items():
        if setup.quantisation and type(layer) in (nn.Linear, Conv1D) and kept.isdisjoint(name.split(".")):
            plain = nn.Linear(*_features(layer), layer.bias is not None, "meta", layer.weight.dtype)
            layer = setup.quantisation.stand_in(plain.requires_grad_(False))
        model.set_submodule(name, _Lora(layer, setup.lora_rank) if setup.lora_rank else layer)


def _linear_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Both libraries leave out the head."""
    head = model.get_output_embeddings()
    for name, each in model.named_modules():
        if isinstance(each, nn.Linear | Conv1D) and each is not head:
            yield name, each


def _features(layer: Any) -> tuple[int, int]:
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def loading_code(name: str, cls: Any, config: Any, trusted: bool, setup: ModelSetup) -> list[str]:
    options = [json.dumps(name), f"dtype={setup.dtype}", *["trust_remote_code=True"] * trusted]
    lines = []
    if setup.quantisation is not None:
        lines.append(f"quantised = transformers.{setup.quantisation.code.format(dtype=setup.dtype)}")
        options += ["quantization_config=quantised", 'device_map="cpu"']
    loader = f"transformers.{_loader(cls, config)}"
    lines.append(f"model = {loader}.from_pretrained({', '.join(options)}){'.train()' * setup.train}")
    if setup.train and getattr(config.get_text_config(), "use_cache", False):
        lines.append("model.config.get_text_config().use_cache = False")
    if setup.lora_rank:
        adapters = f'peft.LoraConfig(r={setup.lora_rank}, target_modules="{_targets(cls, config)}")'
        lines.append(f"model = peft.get_peft_model(model, {adapters})")
    return lines


def _targets(cls: Any, config: Any) -> str:
    """For "all-linear", peft also adapts a mixture's stacked experts, and makes each one's update in full."""
    with torch.device("meta"):
        model = cls._from_config(config)
    others = (each for each in model.modules() if not hasattr(each, "kernel_size"))
    if not any(x.ndim == 3 and min(x.shape) > 1 for each in others for x in each.parameters(recurse=False)):
        return "all-linear"
    names = dict.fromkeys(name.rpartition(".")[2] for name, _ in _linear_layers(model))
    return f".*[.]({'|'.join(names)})"


def _loader(cls: Any, config: Any) -> str:
    """A repository's own class is reached through the Auto class that names it."""
    if getattr(transformers, name := str(cls.__name__), None) is cls:
        return name
    named = (key for key, each in config.auto_map.items() if str(each).endswith(f".{name}"))
    return str(next(named, "AutoModel"))
