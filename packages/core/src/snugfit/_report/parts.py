"""Finds the fitted models and functions that another object holds, such as a trainer or a pipeline."""

import functools
import types
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from snugfit._journal.journal import name_of
from snugfit._python import objects
from snugfit._run.wrappers import unwrapped

# Far enough for a part in a closure of a method of a submodule, and short of a data set's rows.
_DEEPEST, _LONGEST, _MOST_OBJECTS = 8, 1000, 200_000


def fitted_parts(holder: object) -> dict[str, Any]:
    """Their runtimes, by their shortest paths from `holder`. It runs none of the objects' own code.

    Parts that were fitted together have one runtime, which is named after the nearest.
    """
    found: dict[int, tuple[Any, str]] = {}
    seen, waiting = {id(holder): holder}, deque([(holder, "", 0)])
    while waiting and len(seen) < _MOST_OBJECTS:
        value, path, depth = waiting.popleft()
        model, runtime = unwrapped(value)
        if runtime is not None and hasattr(runtime, "journal"):
            found.setdefault(id(runtime), (runtime, path if _is_telling(path) else name_of(model)))
        for step, each in _held_by(model) if depth < _DEEPEST else ():
            if id(each) not in seen and not objects.is_scalar(type(each)):
                seen[id(each)] = each
                waiting.append((each, f"{path}.{step}".lstrip(".") if step else path, depth + 1))
    parts, counts = dict[str, Any](), Counter[str]()
    for runtime, name in found.values():
        counts[name] += 1
        parts[name + f" ({counts[name]})" * (counts[name] > 1)] = runtime
    return parts


def _is_telling(path: str) -> bool:
    """A path through a plugin's private objects would mean nothing to the user."""
    return path[:1].isalpha() and not any(step.startswith("_") for step in path.split("."))


def _held_by(value: Any) -> Iterator[tuple[str, Any]]:
    """Each with the step that leads to it, which is empty within a function."""
    kind = type(value)
    if kind is types.MethodType:
        yield from (("", value.__func__), ("", value.__self__))
    elif issubclass(kind, functools.partial):
        yield from (("", each) for each in (value.func, *value.args, *value.keywords.values()))
    elif kind is types.FunctionType:
        yield from (("", each) for each in (*vars(value).values(), *(value.__defaults__ or ())))
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # Its variable has no value.
                yield "", cell.cell_contents
    elif (base := objects.base_of(kind)) and getattr(base, "__len__", lambda _: 0)(value) <= _LONGEST:
        keys, attributes, values = objects.read(value)
        items = range(len(values) - len(attributes)) if keys is None else keys
        for name, each in zip((*items, *attributes), values, strict=True):
            step = str(name) if type(name) in (str, int) else "_item"
            yield "" if step == "_modules" and issubclass(kind, torch.nn.Module) else step, each
