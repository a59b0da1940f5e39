"""The types with which plugins offer models, optimizers and quantised weights to the command."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class OptimizerSource:
    """An optimizer that `--optimizer` can name."""

    label: str
    make: Callable[[Any], torch.optim.Optimizer]
    """Given the weights."""
    code: str
    """`make` as Python, with `{}` for the weights. It starts with the module to import."""


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    """A form of frozen weights that `--quantise` can name."""

    label: str
    stand_in: Callable[[torch.nn.Linear], torch.nn.Module]
    """A layer on the meta device with the memory and the work of the quantised one. It is only traced."""
    code: str
    """The `quantization_config` as Python, less the library's name, with `{dtype}` for what it runs in."""
    caveat: str | None = None
    """Why a plan cannot lower the activations of such layers, if it cannot."""


@dataclass(frozen=True, kw_only=True)
class ModelSetup:
    """What is done to a model before it is fitted."""

    dtype: torch.dtype
    train: bool = False
    lora_rank: int = 0
    quantisation: Quantisation | None = None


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
    """The size that `snugfit limit` varies by default; None is the last of `sizes`.

    Sizes that grow together are joined by commas, as in "height,width".
    """
    size_step: int = 1
    """That size must be a multiple of this."""
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    """The most that the model says it takes of a size, such as its number of positions."""
    make_labels: Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]] | None = None
    """Given a call's `(args, kwargs)`, the further keyword arguments with which it returns a `loss` field."""
    load: Callable[[], torch.nn.Module] | None = None
    """Makes the model with its pretrained weights, on the CPU. Only `snugfit run` asks for them."""
    with_remote_code: Callable[[], ModelSource] | None = None
    """The source to use instead under `--trust-remote-code`. Nothing else may run downloaded code."""
    adapt: Callable[[torch.nn.Module, ModelSetup], None] | None = None
    """Gives a built model its adapters and quantised layers, in place. With this and `code`, the command
    compares the ways to run the model."""
    code: Callable[[ModelSetup], Sequence[str]] | None = None
    """The lines of Python that load the real model with that set-up, as `model`."""
    training_note: str | None = None
    """Printed after those lines, for a training step."""
    calls: int = 1
    """How often one run of a pipeline calls this model."""
    others: Mapping[str, ModelSource] = field(default_factory=dict)
    """A pipeline's other models, by name. They take turns on the device, and have the same `sizes`. The
    lines of `code` then load the whole pipeline, as `pipe`."""
