"""Names what a guard found changed, for the user who asks why a call was traced again."""

from collections.abc import Sequence
from typing import Any

from snugfit_fx_tracing._guards.dependencies import Dependencies
from snugfit_fx_tracing._guards.state import StateGuard


def change_in(guard: StateGuard, roots: Sequence[Any]) -> str:
    """The model is walked again for the name, as keeping names with each trace would cost more."""
    owner, key = guard.what_changed() or (None, None)
    (walk := Dependencies(roots)).found()
    path = walk.names.get(id(owner))
    name = ".".join(str(step) for step in (path, key) if type(step) is int or (type(step) is str and step))
    if key == "training":
        return "a switch between train() and eval()"
    if name:
        return f"a change of {name!r}"
    return "an added or removed attribute" if path == "" else "a change in what the model's code reads"
