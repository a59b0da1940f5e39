"""The hooks that plugins answer. A third party's answer comes before a built-in's."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import torch

    from snugfit._meter import Meter
    from snugfit._sources import ModelSource

hookspec = pluggy.HookspecMarker("snugfit")


@hookspec(firstresult=True)
def snugfit_meter(device: torch.device) -> Meter | None:
    """A new meter for `device`, not yet started; None for a device that this plugin cannot measure."""


@hookspec(firstresult=True)
def snugfit_model_source(name: str) -> ModelSource | None:
    """The model that `name` means on the command line; None for a name that this plugin does not know."""
