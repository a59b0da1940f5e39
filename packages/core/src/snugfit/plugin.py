"""Everything that a plugin needs: `hookimpl`, and the types that cross hooks."""

import pluggy

from snugfit._meter import Meter, Reading
from snugfit._sources import ModelSource

hookimpl = pluggy.HookimplMarker("snugfit")

__all__ = ["Meter", "ModelSource", "Reading", "hookimpl"]
