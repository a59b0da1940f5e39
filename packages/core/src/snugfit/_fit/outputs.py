"""`outputs=`: a result with only some of its fields, in which reading another raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

from snugfit._call import objects
from snugfit._errors import SnugfitError


def parse_outputs(outputs: object) -> tuple[str, ...] | None:
    names = (outputs,) if isinstance(outputs, str) else outputs
    if names is None:
        return None
    if (
        not isinstance(names, tuple | list | set | frozenset)
        or not names
        or not all(isinstance(n, str) for n in names)
    ):
        raise TypeError(f"outputs must name fields of the result, as in ('loss',), but got {outputs!r}.")
    return tuple(names)


class Selecting:
    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self.__wrapped__, self._names = function, tuple(names)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _select(self.__wrapped__(*args, **kwargs), self._names)


def _select(result: Any, kept: tuple[str, ...]) -> Any:
    cls = type(result)
    contents = objects.read(result) if objects.base_of(cls) else objects.Contents(None, (), [])
    count = len(contents.values) - len(contents.attributes)
    items = getattr(cls, "_fields", None) or contents.keys or ()
    fields = (
        dict(zip((*items, *contents.attributes), contents.values, strict=True)) if len(items) == count else {}
    )
    present = [name for name, value in fields.items() if value is not None]
    if missing := [name for name in kept if name not in present]:
        has = f"has {present}" if present else "has no named fields"
        raise SnugfitError(f"outputs={kept} asks for {missing[0]!r}, but the model's {cls.__name__} {has}.")
    dropped = tuple(name for name in present if name not in kept)
    if not dropped:
        return result
    own = _without(cls, dropped, tuple(items))
    attributes = [name for name in contents.attributes if name not in dropped]
    if contents.keys is None:
        keys, values = None, [None if name in dropped else fields[name] for name in items]
    else:
        keys = tuple(name for name in items if name not in dropped)
        values = [fields[name] for name in keys]
    selected = objects.create(own, values)
    objects.write(
        selected, objects.Contents(keys, tuple(attributes), [*values, *map(fields.get, attributes)])
    )
    return selected


@cache
def _without(cls: Any, dropped: tuple[Any, ...], order: tuple[Any, ...]) -> type:
    def refuse(name: object) -> NoReturn:
        raise SnugfitError(f"{name!r} was not computed, as it is not in the outputs= given to snugfit.fit.")

    def check(key: Any) -> None:
        by_position = isinstance(key, slice) or (type(key) is int and key not in order)
        positions = range(len(order))[key] if by_position else ()
        reach = order[: max([positions] if isinstance(positions, int) else positions, default=-1) + 1]
        # In a mapping, dropping a field moves those after it.
        names = [key] if not by_position else reach if issubclass(cls, dict) else order[key]
        for name in [names] if isinstance(names, str) else names:
            if name in dropped:
                refuse(name)

    def getitem(self: Any, key: Any) -> Any:
        check(key if isinstance(key, str) or cls is not dict else str(key))
        return cls.__getitem__(self, key)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return refuse(key) if key in dropped else cls.get(self, key, default)

    def describe(self: Any) -> str:
        contents = objects.read(self)
        fields = dict(
            zip(
                (*(order if contents.keys is None else contents.keys), *contents.attributes),
                contents.values,
                strict=True,
            )
        )
        shown = (f"{name}={value!r}" for name, value in fields.items() if value is not None)
        return f"{cls.__name__}({', '.join(shown)})"

    # Code that rebuilds a result as `type(result)(fields)` gets the plain type.
    members: dict[str, Any] = {
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__repr__": describe,
    }
    for name in dropped:
        if isinstance(name, str) and (
            name not in order or hasattr(cls, name) or hasattr(cls, "__dataclass_fields__")
        ):
            members[name] = property(lambda _, name=name: refuse(name))  # type: ignore[misc]
    if issubclass(cls, dict):
        members.update(__getitem__=getitem, get=get)
    elif issubclass(cls, tuple):
        members.update(__getitem__=getitem, __iter__=lambda _: refuse(dropped[0]))
    return type(cls.__name__, (cls,), {**members, "__module__": cls.__module__})
