"""The type that crosses the `snugfit_model_source` hook."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """A model that can be named on the command line, and a way to make inputs for it.

    `build` and `make_inputs` create tensors on torch's default device, so the caller chooses where with
    `with torch.device(...)`; `"meta"` allocates nothing.
    """

    build: Callable[[], torch.nn.Module]
    """Makes the model."""
    sizes: Mapping[str, int]
    """The input sizes that can be chosen, with their defaults, such as `{"batch": 1, "tokens": 512}`."""
    make_inputs: Callable[[Mapping[str, int]], tuple[tuple[Any, ...], dict[str, Any]]]
    """Makes the `(args, kwargs)` of one call, given a value for every key of `sizes`."""
    length: str | None = None
    """The size that `snugfit limit` varies by default; None is the last of `sizes`."""
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    """The most that the model says it takes of a size, such as its number of positions."""
    make_labels: Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]] | None = None
    """Given a call's `(args, kwargs)`, the further keyword arguments with which it returns a `loss` field."""
    load: Callable[[], torch.nn.Module] | None = None
    """Makes the model with its pretrained weights, on the CPU. Only `snugfit run` asks for them."""
    with_remote_code: Callable[[], ModelSource] | None = None
    """The source to use instead under `--trust-remote-code`. Nothing else may run downloaded code."""
