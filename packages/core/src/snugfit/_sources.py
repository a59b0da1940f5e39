"""The type that crosses the `snugfit_model_source` hook."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that can be named on the command line, and a way to make inputs for it.

    Both functions create tensors on torch's default device, so the caller chooses where with
    `with torch.device(...)`; `"meta"` allocates nothing.
    """

    build: Callable[[], torch.nn.Module]
    """Makes the model."""
    sizes: Mapping[str, int]
    """The input sizes that can be chosen, with their defaults, such as `{"batch": 1, "tokens": 512}`."""
    make_inputs: Callable[[Mapping[str, int]], tuple[tuple[Any, ...], dict[str, Any]]]
    """Makes the `(args, kwargs)` of one call, given a value for every key of `sizes`."""
