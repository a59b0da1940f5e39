"""Random inputs for a model, from the names that transformers gives its arguments everywhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import SnugfitError

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class _Input:
    defaults: Callable[[Any], dict[str, int]]
    make: Callable[[Any, Sizes], torch.Tensor]


def _token_ids(config: Any, batch: int, tokens: int) -> torch.Tensor:
    return torch.randint(config.get_text_config().vocab_size, (batch, tokens))


def _most_positions(config: Any) -> int | None:
    most = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(most, int) or most <= 0:
        return None
    # Some models keep their first two positions for padding, and say 514 where they take 512.
    return most - 2 if most > 2 and most % 8 == 2 else most


def _positions(config: Any) -> int:
    return min(_most_positions(config) or 512, 512)


def _image_size(config: Any) -> dict[str, int]:
    size = getattr(config, "image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    return {"height": height, "width": width}


_INPUTS = {
    "input_ids": _Input(
        lambda config: {"tokens": _positions(config)},
        lambda config, sizes: _token_ids(config, sizes["batch"], sizes["tokens"]),
    ),
    "pixel_values": _Input(
        _image_size,
        lambda config, s: torch.randn(
            s["batch"], getattr(config, "num_channels", 3), s["height"], s["width"]
        ),
    ),
    "input_values": _Input(
        lambda config: {"samples": 160_000}, lambda config, s: torch.randn(s["batch"], s["samples"])
    ),
    "input_features": _Input(
        lambda config: {"frames": 2 * config.max_source_positions},
        lambda config, sizes: torch.randn(sizes["batch"], config.num_mel_bins, sizes["frames"]),
    ),
}
_DECODER = _Input(
    lambda config: {"decoder_tokens": min(_positions(config), 64)},
    lambda config, sizes: _token_ids(config, sizes["batch"], sizes["decoder_tokens"]),
)


def inputs_for(
    cls: Any, config: Any, dtype: torch.dtype
) -> tuple[Sizes, Callable[[Sizes], tuple[tuple[Any, ...], dict[str, Any]]]]:
    """The sizes that can be chosen, with their defaults, and the function that makes a call's arguments."""
    try:
        inputs = {cls.main_input_name: _INPUTS[cls.main_input_name]}
        if getattr(config, "is_encoder_decoder", False) and hasattr(config.get_text_config(), "vocab_size"):
            inputs["decoder_input_ids"] = _DECODER
        sizes = {name: size for each in inputs.values() for name, size in each.defaults(config).items()}
    except (KeyError, AttributeError, TypeError):
        raise SnugfitError(
            f"The shape of {cls.__name__}'s input {cls.main_input_name!r} cannot be told from its "
            "configuration. Write a function that returns the model and its inputs, and name it as "
            "file.py:function."
        ) from None

    def make(chosen: Sizes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        tensors = {name: each.make(config, chosen) for name, each in inputs.items()}
        return (), {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}

    return {"batch": 1, **sizes}, make


def length_of(sizes: Sizes) -> str:
    """Images and spectrograms mostly have one size only, so there it is the batch that grows."""
    return next((name for name in ("tokens", "samples") if name in sizes), "batch")


def max_sizes_of(config: Any, sizes: Sizes) -> Sizes:
    most = _most_positions(config)
    known = {"tokens": most, "decoder_tokens": getattr(config, "max_target_positions", most)}
    return {name: size for name, size in known.items() if size and name in sizes}
