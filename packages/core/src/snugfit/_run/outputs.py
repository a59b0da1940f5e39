"""`outputs=`: a result with only some of its fields, in which reading another raises."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

from snugfit._errors import SnugfitError
from snugfit._python import objects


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
    attributes = [name for name in contents.attributes if name not in dropped]
    if contents.keys is None:
        keys, values = None, [None if name in dropped else fields[name] for name in items]
    else:
        keys = tuple(name for name in items if name not in dropped)
        values = [fields[name] for name in keys]
    left = objects.Contents(keys, tuple(attributes), [*values, *map(fields.get, attributes)])
    return _partial(cls, dropped, tuple(items), left)


def _partial(cls: type, dropped: tuple[Any, ...], order: tuple[Any, ...], left: objects.Contents) -> Any:
    result = objects.create(_without(cls, dropped, order), left.values[: len(order)])
    objects.write(result, left)
    return result


def _refuse(name: object) -> NoReturn:
    raise SnugfitError(f"{name!r} was not computed, as it is not in the outputs= given to snugfit.fit.")


def _reached(cls: type, order: tuple[Any, ...], key: Any) -> Sequence[Any]:
    """The fields that `result[key]` depends on."""
    if not isinstance(key, slice) and (type(key) is not int or key in order or cls is dict):
        return [key]
    positions = range(len(order))[key] if isinstance(key, slice) else [range(len(order))[key]]
    if issubclass(cls, dict):  # In a mapping, dropping a field moves those after it.
        return order if isinstance(key, int) and key < 0 else order[: max(positions, default=-1) + 1]
    return [order[at] for at in positions]


@cache
def _without(cls: Any, dropped: tuple[Any, ...], order: tuple[Any, ...]) -> type:
    def getitem(self: Any, key: Any) -> Any:
        for name in _reached(cls, order, key):
            if name in dropped:
                _refuse(name)
        return cls.__getitem__(self, key)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return _refuse(key) if key in dropped else cls.get(self, key, default)

    def describe(self: Any) -> str:
        contents = objects.read(self)
        names = (*(order if contents.keys is None else contents.keys), *contents.attributes)
        fields = dict(zip(names, contents.values, strict=True))
        shown = (f"{name}={value!r}" for name, value in fields.items() if value is not None)
        return f"{cls.__name__}({', '.join(shown)})"

    def refusing(name: str) -> property:
        return property(lambda _: _refuse(name))

    members: dict[str, Any] = {
        "__module__": cls.__module__,
        # Code that rebuilds a result as `type(result)(fields)` gets the plain type.
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__reduce_ex__": lambda self, _: (_partial, (cls, dropped, order, objects.read(self))),
        "__repr__": describe,
    }
    has_attributes = hasattr(cls, "__dataclass_fields__")
    for name in dropped:
        if isinstance(name, str) and (name not in order or has_attributes or issubclass(cls, tuple)):
            members[name] = refusing(name)
    if issubclass(cls, dict):
        members.update(__getitem__=getitem, get=get)
    elif issubclass(cls, tuple):
        members.update(__getitem__=getitem, __iter__=lambda _: _refuse(dropped[0]))
    return type(cls.__name__, (cls,), members)
