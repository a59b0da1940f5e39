"""Reads, writes and rebuilds Python containers without running their own code."""

import enum
import functools
import logging
import numbers
import pathlib
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

T = TypeVar("T")

SCALARS: tuple[type, ...] = (
    type(None),
    numbers.Number,
    str,
    bytes,
    range,
    slice,
    torch.dtype,
    torch.device,
    torch.Size,
)
SCALARS += (torch.SymInt, torch.SymFloat, torch.SymBool)
"""Compared by value."""


class Sealed:
    """Bookkeeping, snugfit's or a plugin's, which is no part of a model's state.

    Tracing does not look inside an instance. A change there is not undone, replayed or noticed by a guard.
    """


class Lease(Protocol):
    """One thread's hold on some weights. Until it lets go, that thread may use no other `Fetched` tensor."""

    def has_room(self) -> bool:
        """Whether they can all be on the device at once. If not, `fetch` copies some."""

    def fetch(self) -> list[torch.Tensor]:
        """Plain tensors, for reading on the caller's stream. No view of them may outlive the hold."""

    def let_go(self) -> None:
        """It bears running twice, or after half a `fetch`."""


def standing_for_leaf(tensor: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
    """A trace then takes `tensor` for a parameter, whose gradient is added to the leaf's at once."""
    vars(tensor).update(_is_param=True, _snugfit_leaf=leaf)
    return tensor


def leaf_behind(tensor: torch.Tensor) -> torch.Tensor:
    leaf: torch.Tensor = vars(tensor).get("_snugfit_leaf", tensor)
    return leaf


class Fetched(torch.Tensor):
    """A weight that is kept elsewhere. A plan leases it, and any other operator fetches it for itself.

    A graph takes it like any other tensor. Its gradient is added to one that exists already.
    """

    def _weight_name(self) -> str:
        raise NotImplementedError

    @staticmethod
    def _lease(tensors: Sequence[torch.Tensor]) -> Lease:
        """Those that are plain already are given back as they are."""
        raise NotImplementedError


def lease_of(tensors: Sequence[torch.Tensor]) -> Lease | None:
    """None if all of them are plain."""
    for each in tensors:
        if isinstance(each, Fetched):
            return each._lease(tensors)
    return None


_SEALED = (
    Sealed,
    type,
    enum.Enum,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    functools.partial,
    logging.Logger,
    pathlib.PurePath,
    torch.Tensor,
)
_BASES = (OrderedDict, defaultdict, dict, list, tuple, deque, set, frozenset, types.SimpleNamespace)
HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Contents(NamedTuple):
    """`values` holds the items of a sequence or mapping, then the attributes."""

    keys: tuple[Any, ...] | None
    attributes: tuple[str, ...]
    values: list[Any]


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


@_by_class
def is_scalar(cls: type) -> bool:
    return issubclass(cls, SCALARS)


@_by_class
def base_of(cls: type) -> type | None:
    """The built-in type that holds all of an instance's state; None if some of it is out of reach."""
    if issubclass(cls, (*SCALARS, *_SEALED)):
        return None
    for base in _BASES:
        if issubclass(cls, base):
            return base
    written_in_python = all(
        parent.__flags__ & (HEAP_TYPE | _IMMUTABLE_TYPE) == HEAP_TYPE and "pybind11" not in parent.__module__
        for parent in cls.__mro__[:-1]
    )
    return object if written_in_python and cls is not object else None


@_by_class
def slots_of(cls: type) -> dict[str, Any]:
    owners = [parent for parent in cls.__mro__ if "__slots__" in vars(parent) or parent is defaultdict]
    members = (item for parent in owners for item in vars(parent).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def is_tensor(value: object) -> bool:
    """`isinstance` would ask the object for its `__class__`, which a proxy answers with code of its own."""
    return issubclass(type(value), torch.Tensor)


def instance_dict(value: object) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def items_in(container: Any) -> Iterable[Any]:
    """Those of a list, tuple or dict, whatever its subclass says."""
    if type(container) is dict:
        return container.values()
    base: Any = base_of(type(container)) or tuple  # A `torch.Size` counts as a scalar.
    return base.values(container) if issubclass(base, dict) else base.__iter__(container)  # type: ignore[no-any-return]


def read(value: Any) -> Contents:
    base: Any = base_of(type(value))
    keys, items = None, []
    if issubclass(base, dict):
        keys, items = tuple(base.keys(value)), list(base.values(value))
    elif base not in (object, types.SimpleNamespace):
        items = list(base.__iter__(value))
    attributes = dict(instance_dict(value) or ())
    for name, member in slots_of(type(value)).items():
        try:
            attributes[name] = member.__get__(value)
        except AttributeError:
            continue
    return Contents(keys, tuple(attributes), [*items, *attributes.values()])


def write(target: Any, contents: Contents) -> None:
    """Makes `target` hold `contents` and nothing else."""
    base: Any = base_of(type(target))
    count = len(contents.values) - len(contents.attributes)
    items = contents.values[:count]
    if contents.keys is not None:
        _write_mapping(base, target, contents.keys, items)
    elif base in (list, deque, set):
        base.clear(target)
        (base.update if base is set else base.extend)(target, items)
    attributes = dict(zip(contents.attributes, contents.values[count:], strict=True))
    for name, member in slots_of(type(target)).items():
        if name in attributes:
            member.__set__(target, attributes.pop(name))
        else:
            with suppress(AttributeError):
                member.__delete__(target)
    if (own := instance_dict(target)) is not None:
        _write_mapping(dict, own, tuple(attributes), list(attributes.values()))


def _write_mapping(base: Any, target: Any, keys: Sequence[Any], values: Sequence[Any]) -> None:
    # Entries that stay are never missing for a moment, unless the order changes.
    for key in base.keys(target) - set(keys):
        base.__delitem__(target, key)
    if any(old != new for old, new in zip(base.keys(target), keys, strict=False)):
        base.clear(target)
    for key, value in zip(keys, values, strict=True):
        base.__setitem__(target, key, value)


def is_immutable(cls: type) -> bool:
    return base_of(cls) in (tuple, frozenset)


def create(cls: type, items: Sequence[Any] = ()) -> Any:
    """A bare instance for `write` to fill. Only an immutable one takes its `items` here."""
    base: Any = base_of(cls)
    if hasattr(cls, "n_sequence_fields"):  # Such as the pair that `topk` returns.
        return cls(items)
    return base.__new__(cls, items) if is_immutable(cls) else base.__new__(cls)


def reachable(root: Any, parts: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """`root` and all that `parts` leads to from it, each once."""
    waiting, seen = [root], {}
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            yield value
            waiting += parts(value)
