"""Lets the model's Python take a symbolic size for the integer that it stands for."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from snugfit.internal.calls import ThreadPatch
from snugfit.internal.sizes import from_torch
from snugfit_fx_tracing._provenance import Author, author_of
from snugfit_fx_tracing._replay.messages import formats_a_message, mark_for
from snugfit_fx_tracing._traced import traced_of

_KINDS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ATTRIBUTES = [ThreadPatch(kind, "__getattribute__") for kind in _KINDS]
_TEXTS = [ThreadPatch(kind, "__repr__") for kind in _KINDS]
_FIELDS = [ThreadPatch(kind, "__format__") for kind in _KINDS]
_LENGTH = ThreadPatch(builtins, "len")


@contextmanager
def passing_for_integers() -> Iterator[None]:
    with ExitStack() as stack:
        handlers = (_ATTRIBUTES, _attribute), (_TEXTS, _text), (_FIELDS, _field), ([_LENGTH], _length)
        for patches, handler in handlers:
            for patch in patches:
                stack.enter_context(patch.handled_by(handler))
        yield


def _attribute(original: Any, number: Any, name: str) -> Any:
    """A branch behind `isinstance(length, int)` would otherwise go unseen."""
    if name == "__class__" and _caller() in (Author.USER, Author.PACKAGE):
        return _KINDS[type(number)]
    return original(number, name)


def _text(original: Any, number: Any) -> Any:
    """The text may become a key or a result, so it has the number, which pins it."""
    return original(number) if _caller() is Author.TORCH else repr(_KINDS[type(number)](number))


def _field(original: Any, number: Any, spec: str) -> Any:
    """Of an f-string. Only in a message does the number stay a symbol."""
    if _caller() is Author.TORCH:
        return original(number, spec)
    frame = sys._getframe(2)
    while author_of(frame.f_code, frame.f_globals) in (Author.SNUGFIT, Author.TORCH) and frame.f_back:
        frame = frame.f_back  # The field is a tensor with one element.
    if formats_a_message(frame):
        return mark_for(from_torch(number), spec)
    return format(_KINDS[type(number)](number), spec)


def _length(original: Any, value: Any) -> Any:
    """Python makes a plain number of what `__len__` returns."""
    traced = traced_of(value)
    return value.shape[0] if traced and traced.metadata.shape else original(value)


def _caller() -> Author:
    """Of a handler, past any frames of the standard library."""
    frame = sys._getframe(3)
    while (author := author_of(frame.f_code, frame.f_globals)) is Author.STANDARD and frame.f_back:
        frame = frame.f_back
    return author
