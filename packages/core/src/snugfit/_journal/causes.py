"""Says why a call has to be traced, from how it differs from those that were traced before."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from snugfit._call.call import AMBIENT_NAMES, Call
from snugfit._call.capture import Capture

_MOST_CALLS = 256
_NEW_SIZE = "a new size"


class Causes:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        self._traced = OrderedDict[tuple[Hashable, Any], weakref.ref[Capture] | None]()
        """By the function and the call's key, with the latest last."""

    def __bool__(self) -> bool:
        return bool(self._traced)

    def remember(self, function: Hashable, call: Call, capture: Capture) -> None:
        self._traced.pop((function, call.key), None)
        self._traced[function, call.key] = weakref.ref(capture) if hasattr(capture, "why_stale") else None
        if len(self._traced) > _MOST_CALLS:
            self._traced.popitem(last=False)

    def of(self, function: Hashable, call: Call) -> str | None:
        """None for the function's first call."""
        keys = [key for its, key in reversed(self._traced) if its == function]
        if not keys:
            return None
        like = call.key if call.key in keys else next((key for key in keys if key[0] == call._family), None)
        if like is None:
            return _difference(call._family, [key[0] for key in keys])
        reference = self._traced[function, like]
        capture: Any = reference and reference()
        if capture is not None and (why := capture.why_stale(call, like == call.key)):
            return str(why)
        if like == call.key:
            return "an earlier trace that was no longer kept"
        return "new strides" if like[1] == tuple(call._sizes) else _NEW_SIZE  # type: ignore[index]


def _difference(family: Sequence[Any], earlier: Sequence[Sequence[Any]]) -> str:
    """A family is torch's settings, and then all that is known of the arguments but for their sizes."""
    same_arguments = [each for each in earlier if _arguments(each) == _arguments(family)]
    if any(each[0] == family[0] for each in same_arguments):
        return _NEW_SIZE
    settings = zip(AMBIENT_NAMES, family[0], (same_arguments or earlier)[0][0], strict=True)
    if same_arguments or all(each[0] != family[0] for each in earlier):
        return next(f"a change of {name}" for name, now, then in settings if now != then)
    return "other arguments"


def _arguments(family: Sequence[Any]) -> list[Any]:
    """Without which of a tensor's lengths are 0 or 1, as to the user those are sizes like any other."""

    def is_tensor(entry: Any) -> bool:
        return type(entry) is tuple and isinstance(entry[0], type) and issubclass(entry[0], torch.Tensor)

    return [(*each[:-1], len(each[-1])) if is_tensor(each) else each for each in family[1:]]
