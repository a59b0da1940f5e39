"""Finds the Python state that a call can read or change: attributes, containers, closures and globals."""

from __future__ import annotations

import argparse
import collections
import dis
import functools
import random
import sys
import types
from collections.abc import Callable, ItemsView, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from snugfit._call import objects
from snugfit_fx_tracing._provenance import file_of, is_library, is_standard

MISSING = object()
# A container this long is a vocabulary or a data set. Only its length is watched.
_LONGEST = 10_000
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
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN_STANDARD = (argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)


@dataclass(frozen=True)
class Binding:
    """One name: a global in a dict, an attribute of a class, a slot, or the cell of a closure."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, MISSING)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, MISSING)
        try:
            return object.__getattribute__(self.owner, self.name)
        except (AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner.pop(self.name, None) if value is MISSING else self.owner.update({self.name: value})
            return
        base: Any = type if isinstance(self.owner, type) else object
        if value is MISSING:
            base.__delattr__(self.owner, self.name)
        else:
            base.__setattr__(self.owner, self.name, value)


@dataclass
class Reach:
    dicts: list[dict[Any, Any]] = field(default_factory=list)
    sequences: list[Any] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    instances: list[Any] = field(default_factory=list)
    """Their classes are watched: assigning `__class__` is a common way to patch a layer."""
    long: list[Any] = field(default_factory=list)
    arrays: list[np.ndarray[Any, Any]] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    """Of random numbers."""
    iterators: list[str] = field(default_factory=list)
    """The names of iterators and open files: a step of one cannot be taken back."""
    names: dict[int, str] = field(default_factory=dict)
    """A dotted path for the id of everything that was reached."""
    unwatchable: bool = False
    """Some state is out of Python's sight, so no later call can be proved to be like this one."""


def reach_from(roots: Iterable[Any], excluded: Iterable[Any]) -> Reach:
    """Breadth first, so that each object gets its shortest name."""
    walk = _Walk({id(value) for value in excluded})
    for root in roots:
        walk.visit(root, "")
    while walk.waiting:
        walk.expand(*walk.waiting.popleft())
    return walk.reach


class _Walk:
    def __init__(self, excluded: set[int]) -> None:
        self.reach, self._excluded = Reach(), excluded
        self.waiting: collections.deque[tuple[Any, str]] = collections.deque()
        self._bound: set[tuple[int, str]] = set()

    def visit(self, value: Any, name: str) -> None:
        if type(value) in _ATOMS or id(value) in self.reach.names:
            return
        if id(value) in self._excluded:
            # An argument that the model also reaches by another way: next time the two may differ.
            self.reach.unwatchable |= not objects.is_immutable(type(value))
            return
        self.reach.names[id(value)] = name
        self.waiting.append((value, name))

    def expand(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._function(value, name)
        elif kind is types.MethodType:
            self.visit(value.__self__, name)
            self.visit(value.__func__, name)
        elif issubclass(kind, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self.visit(part, name)
        elif kind in (staticmethod, classmethod, property):
            self.visit(value.fget if kind is property else value.__func__, name)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, np.ndarray):
            self.reach.arrays.append(value)
        elif kind in (torch.Tensor, torch.nn.Parameter) or issubclass(kind, objects.Fetched):
            self.visit(vars(value), name)
        elif issubclass(kind, tuple(RANDOM_STATES)) and kind is not random.SystemRandom:
            self.reach.generators.append(value)
        elif issubclass(kind, torch.jit.ScriptModule | random.SystemRandom):
            self.reach.unwatchable = True
        elif base := objects.base_of(kind):
            if base is not object or not is_standard(file_of(kind)) or issubclass(kind, _PLAIN_STANDARD):
                self._container(value, base, name)
        elif hasattr(kind, "__next__") and value not in (sys.stdout, sys.stderr):
            self.reach.iterators.append(name or kind.__name__)

    def _container(self, value: Any, base: type, name: str) -> None:
        if base not in (object, types.SimpleNamespace):
            if base.__len__(value) > _LONGEST:  # type: ignore[attr-defined]
                self.reach.long.append(value)
            elif issubclass(base, dict):
                self._dict(value, name)
            else:
                self.reach.sequences.append(value)
                for at, item in enumerate(base.__iter__(value)):  # type: ignore[attr-defined]
                    self.visit(item, _child(name, at))
        if type(value) is base and base is not types.SimpleNamespace:
            return
        self.visit(type(value), "")
        self.reach.instances.append(value)
        for slot in objects.slots_of(type(value)):
            self._bind(value, slot, _child(name, slot))
        attributes = objects.instance_dict(value)
        if attributes is not None and id(attributes) not in self.reach.names:
            self.reach.names[id(attributes)] = name
            for table in _MODULE_TABLES if isinstance(value, torch.nn.Module) else ():
                self.visit(attributes.get(table), name)
            self._dict(attributes, name)

    def _dict(self, table: dict[Any, Any], name: str) -> None:
        self.reach.dicts.append(table)
        for key, item in items_of(table):
            if type(item) not in _ATOMS:
                self.visit(item, _child(name, key))

    def _bind(self, owner: Any, attribute: str, name: str) -> Any:
        binding = Binding(owner, attribute)
        if (id(owner), attribute) not in self._bound:
            self._bound.add((id(owner), attribute))
            self.reach.bindings.append(binding)
            self.visit(binding.get(), name)
        return binding.get()

    def _class(self, cls: type) -> None:
        if not is_library(file_of(cls)):
            for attribute in vars(cls):
                if not attribute.startswith(("__", "_abc_")) or attribute in ("__call__", "__getattr__"):
                    self._bind(cls, attribute, attribute)
        elif "forward" in vars(cls):
            self._bind(cls, "forward", "forward")
        for parent in cls.__bases__:
            self.visit(parent, "")

    def _function(self, function: types.FunctionType, name: str) -> None:
        code = function.__code__
        library = is_library(code.co_filename)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            held = Binding(cell, "cell_contents").get()
            # A library's closure matters when it wraps the user's model or function.
            if not library or callable(held) or isinstance(held, torch.Tensor):
                self._bind(cell, "cell_contents", variable)
        if library:
            return
        self.visit(vars(function), name)
        self.visit(function.__defaults__, name)
        self.visit(function.__kwdefaults__, name)
        read, attributes = _names_in(code)
        for variable in read:
            self._attributes_of(self._bind(function.__globals__, variable, variable), attributes, set())

    def _attributes_of(self, value: Any, attributes: frozenset[str], done: set[int]) -> None:
        """`settings.FLAG`, where `settings` is one of the user's Python modules."""
        if type(value) is types.ModuleType and id(value) not in done:
            table = vars(value)
            if not is_library(table.get("__file__") or "<frozen>"):
                for attribute in attributes & table.keys():
                    self._attributes_of(
                        self._bind(table, attribute, attribute), attributes, done | {id(value)}
                    )


_ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, object}


def items_of(table: dict[Any, Any]) -> ItemsView[Any, Any]:
    """In the order that the model sees, and without running a subclass's code."""
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    return base.items(table)  # type: ignore[no-any-return]


def _child(name: str, key: object) -> str:
    key = key if isinstance(key, str | int) else "item"
    return f"{name}.{key}" if name else str(key)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that `code` uses, and every name in it."""
    codes = list(_nested(code))
    steps = (step for each in codes for step in dis.get_instructions(each))
    read = dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL"))
    return tuple(read), frozenset(name for each in codes for name in each.co_names)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
