"""The type that crosses the `snugfit_quantised_layer` hook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class QuantisedLayer:
    """Where a module keeps a frozen weight's codes and scales. Paths are dotted, and start at the module."""

    tensors: Mapping[str, str]
    """For each path that leads to one of them, its name. Paths with one name are all given one tensor.

    A name that has no tensor is skipped. A parameter has its own name, and may be of a subclass.
    Checkpoints go by the other names, so those should tell apart formats that have the same shapes.
    """
    casts: Mapping[str, torch.dtype | None] = field(default_factory=dict)
    """The parameters that a call converts in place, each with its new dtype, or None if the input decides."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The values that attributes must have while the module is offloaded, by their paths."""
    refusal: str | None = None
    """Why the module cannot be offloaded as it is now, and what to try."""
