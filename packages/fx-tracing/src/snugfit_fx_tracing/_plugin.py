"""The hooks that this package answers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from snugfit.plugin import Call, Capture


@hookimpl
def snugfit_capture(call: Call) -> Capture:
    from snugfit_fx_tracing._capture import RecordedCall

    return RecordedCall(call)
