"""The places that hold Python state, as a walk lists them."""

from __future__ import annotations

import collections
import contextvars
import random
from collections.abc import Callable, ItemsView, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

MISSING = object()
RANDOM_STATES: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda each: each.bit_generator.state,
        lambda each, state: setattr(each.bit_generator, "state", state),
    ),
    torch.Generator: (
        lambda each: each.get_state().numpy(),
        lambda each, a: each.set_state(torch.from_numpy(a)),
    ),
}
"""How the state of each kind of random generator is read and written."""


@dataclass(frozen=True, eq=False)
class Binding:
    """One name: a global in a dict, an attribute of a class or function, a slot, a cell or a `ContextVar`."""

    owner: Any
    name: Any

    def get(self) -> Any:
        kind = type(self.owner)
        if issubclass(kind, dict):
            return dict.get(self.owner, self.name, MISSING)
        if issubclass(kind, type):
            return vars(self.owner).get(self.name, MISSING)
        try:
            if kind is contextvars.ContextVar:
                return self.owner.get()
            return object.__getattribute__(self.owner, self.name)
        except (AttributeError, ValueError, LookupError):
            return MISSING

    def set(self, value: Any) -> None:
        kind = type(self.owner)
        if issubclass(kind, dict):
            table = _dict_base(self.owner)
            if value is not MISSING:
                table.__setitem__(self.owner, self.name, value)
            elif table.__contains__(self.owner, self.name):
                table.__delitem__(self.owner, self.name)
        elif kind is contextvars.ContextVar:
            if value is not MISSING:  # Only the token of its first `set` could unset it.
                self.owner.set(value)
        else:
            base: Any = type if issubclass(kind, type) else object
            if value is MISSING:
                base.__delattr__(self.owner, self.name)
            else:
                base.__setattr__(self.owner, self.name, value)


@dataclass(frozen=True, eq=False)
class View:
    """What `read(value)` gives at any moment, as a sequence."""

    read: Callable[[Any], Iterable[Any]]
    value: Any

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read(self.value))

    def __len__(self) -> int:
        return len([*self.read(self.value)])


@dataclass
class Reach:
    dicts: list[dict[Any, Any]] = field(default_factory=list)
    sequences: list[Any] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    instances: list[Any] = field(default_factory=list)
    """Their classes are watched: assigning `__class__` is a common way to patch a layer."""
    namespaces: list[Any] = field(default_factory=list)
    """Classes, and the dicts of Python modules. They are watched for new names."""
    long: list[Any] = field(default_factory=list)
    """Containers whose length is watched."""
    views: list[View] = field(default_factory=list)
    """State that can be read, but not put back."""
    arrays: list[np.ndarray[Any, Any]] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    """Of random numbers."""
    iterators: list[str] = field(default_factory=list)
    """The names of iterators and open files: a step of one cannot be taken back."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def include(self, other: Reach) -> None:
        for name, items in vars(other).items():
            getattr(self, name).extend(items)


def _dict_base(table: dict[Any, Any]) -> Any:
    return collections.OrderedDict if issubclass(type(table), collections.OrderedDict) else dict


def items_of(table: dict[Any, Any]) -> ItemsView[Any, Any]:
    """In the order that the model sees, and without running a subclass's code."""
    return _dict_base(table).items(table)  # type: ignore[no-any-return]


def keys_of(table: dict[Any, Any]) -> Iterable[Any]:
    return _dict_base(table).keys(table)  # type: ignore[no-any-return]


def values_of(table: dict[Any, Any]) -> Iterable[Any]:
    return _dict_base(table).values(table)  # type: ignore[no-any-return]


def table_of(namespace: Any) -> Any:
    return vars(namespace) if issubclass(type(namespace), type) else namespace
