"""Follows references from a call to the objects that it can read or change."""

from __future__ import annotations

import argparse
import builtins
import collections
import contextvars
import enum
import functools
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.internal.calls import objects
from snugfit_fx_tracing._guards import natives
from snugfit_fx_tracing._guards.reach import RANDOM_STATES, Binding, Reach, View, items_of
from snugfit_fx_tracing._provenance import file_of, is_library, is_standard
from snugfit_fx_tracing._torch_private import OPERATORS

# A container this long is a vocabulary or a data set. Its items are watched only if the call names it.
_LONGEST = 10_000
UNLIMITED = 1 << 30
_ATOMS = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, object}
# Any copy of a module's globals leads here. The names in it that the call uses are watched one by one.
_BUILTINS = vars(builtins)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_PLAIN_STANDARD = (argparse.Namespace, collections.UserDict, collections.UserList, collections.ChainMap)
_PARTS: dict[type, Callable[[Any], Iterable[Any]]] = {
    types.MethodType: lambda each: (each.__self__, each.__func__),
    functools.partial: lambda each: (each.func, each.args, each.keywords),
    staticmethod: lambda each: (each.__func__,),
    classmethod: lambda each: (each.__func__,),
    property: lambda each: (each.fget,),
}


class AccessPath(NamedTuple):
    """How an object was reached."""

    path: str = ""
    handle: str = ""
    """The last variable or attribute on the way that the model's own code would have to name."""
    is_own: bool = True
    """What a trace does to the model's own state is undone. A library's state is only watched."""
    depth: int = UNLIMITED
    """How many more levels are followed."""

    def item(self, key: object) -> AccessPath:
        key = key if type(key) is str or type(key) is int else "item"
        return AccessPath(
            f"{self.path}.{key}" if self.path else str(key), self.handle, self.is_own, self.depth - 1
        )

    def variable(self, name: str) -> AccessPath:
        return AccessPath(name, name, self.is_own, self.depth)

    def watched(self, depth: int = UNLIMITED) -> AccessPath:
        return AccessPath(self.path, self.handle, False, min(depth, self.depth))


class Walk:
    """Breadth first, so that each object gets its shortest name. A subclass says what to do with code."""

    def __init__(self, excluded: Iterable[Any]) -> None:
        self.names: dict[int, str] = {}
        """A dotted path for the id of everything that is the model's own."""
        self.unwatchable = False
        """No later call can be proved to be like this one."""
        self._excluded = {id(value) for value in excluded}
        self._found = {True: Reach(), False: Reach()}
        self._waiting: collections.deque[tuple[Any, AccessPath]] = collections.deque()
        self._watched: dict[int, int] = {}
        self._bound: set[tuple[int, str, bool]] = set()

    def found(self) -> tuple[Reach, Reach]:
        """Since it was last asked: the model's own state, and the state that is only watched."""
        while self._waiting:
            self._expand(*self._waiting.popleft())
        found, self._found = self._found, {True: Reach(), False: Reach()}
        return found[True], found[False]

    def visit(self, value: Any, route: AccessPath) -> None:
        if type(value) in _ATOMS or id(value) in self.names or value is _BUILTINS:
            return
        if id(value) in self._excluded:
            # An argument that the model also reaches by another way: next time the two may differ.
            self.unwatchable |= not objects.is_immutable(type(value))
            return
        if not route.is_own and route.depth > UNLIMITED // 2 and _is_users(type(value)):  # type: ignore[arg-type]
            route = route._replace(is_own=True)
        if route.is_own:
            self.names[id(value)] = route.path
        elif self._watched.get(id(value), -UNLIMITED) >= (depth := min(route.depth, UNLIMITED // 2)):
            return
        else:
            self._watched[id(value)] = depth
        self._waiting.append((value, route))

    def bind(self, owner: Any, name: str, route: AccessPath, follow: bool = True) -> Any:
        value = (binding := Binding(owner, name)).get()
        if (id(owner), name, route.is_own) not in self._bound:
            self._bound.add((id(owner), name, route.is_own))
            self._found[route.is_own].bindings.append(binding)
            if follow:
                self.visit(value, route)
        return value

    def watch(self, view: View) -> None:
        self._found[False].views.append(view)

    def _expand(self, value: Any, route: AccessPath) -> None:
        kind, reach = type(value), self._found[route.is_own]
        if kind is types.FunctionType:
            self._function(value, route)
        elif issubclass(kind, type):
            self._class(value, route)
        elif issubclass(kind, types.ModuleType):
            self._module(value, route)
        elif parts := next((read for base, read in _PARTS.items() if issubclass(kind, base)), None):
            for part in parts(value):
                self.visit(part, route)
        elif route.depth <= 0 or issubclass(kind, (objects.Sealed, *OPERATORS, *_triton_kernels())):
            return
        elif issubclass(kind, torch.Tensor):
            if not issubclass(kind, objects.Fetched) or route.is_own:
                self.visit(vars(value), route)
        elif issubclass(kind, np.ndarray):
            reach.arrays.append(value)
        elif issubclass(kind, torch.jit.ScriptModule | random.SystemRandom):
            self.unwatchable |= route.is_own
        elif issubclass(kind, tuple(RANDOM_STATES)):
            reach.generators.append(value)
        elif kind is contextvars.ContextVar:
            self.bind(value, "value", route)
        elif base := objects.base_of(kind):
            if base is object and is_standard(file_of(kind)) and not issubclass(kind, _PLAIN_STANDARD):
                self._standard(value, route)
            elif _is_users(kind) or not issubclass(kind, threading.Thread):  # type: ignore[arg-type]
                # A library's thread keeps notes of its own, as tqdm's does of the time.
                self._container(value, base, route)
        else:
            self._native(value, route)

    def _native(self, value: Any, route: AccessPath) -> None:
        kind, is_near = type(value), route.depth > UNLIMITED // 2
        held = natives.held_by(value)
        for part in held or ():
            self.visit(part, route)
        if hasattr(kind, "__next__") and held is None:
            if route.is_own and value is not sys.stdout and value is not sys.stderr:
                self._found[True].iterators.append(route.path or kind.__name__)
        elif not is_near:
            return
        elif issubclass(kind, enum.Enum):
            self.visit(vars(value).get("_value_"), route)
        elif not objects.is_scalar(kind) and (read := natives.reader_of(value)):
            self.watch(view := View(read, value))
            for part in view:
                self.visit(part, route.watched())
        elif held is None and not natives.is_inert(value):
            self._opaque(value, route)
        elif held is None and not is_library(file_of(kind)):  # The user's subclass of a built-in type.
            self._attributes(value, route)

    def _container(self, value: Any, base: Any, route: AccessPath) -> None:
        if base not in (object, types.SimpleNamespace):
            if base.__len__(value) > _LONGEST:
                self._found[route.is_own].long.append(value)
                self._long(value, route)
            else:
                self._items(value, route)
        if type(value) is not base or base is types.SimpleNamespace:
            self._attributes(value, route)

    def _items(self, value: Any, route: AccessPath) -> None:
        base: Any = objects.base_of(type(value))
        is_dict, reach = issubclass(base, dict), self._found[route.is_own]
        (reach.dicts if is_dict else reach.sequences).append(value)
        for key, item in items_of(value) if is_dict else enumerate(base.__iter__(value)):
            if type(item) not in _ATOMS:
                self.visit(item, route.item(key))

    def _attributes(self, value: Any, route: AccessPath) -> None:
        kind, reach = type(value), self._found[route.is_own]
        is_named = _is_users(kind) or kind in (types.SimpleNamespace, argparse.Namespace)  # type: ignore[arg-type]

        def route_to(name: str) -> AccessPath:
            return route.item(name)._replace(handle=name) if is_named else route.item(name)

        self.visit(kind, route.variable(""))
        reach.instances.append(value)
        for slot in objects.slots_of(kind):
            self.bind(value, slot, route_to(slot))
        attributes = objects.instance_dict(value)
        if attributes is None or id(attributes) in self.names:
            return
        if route.is_own:
            self.names[id(attributes)] = route.path
        for table in _MODULE_TABLES if issubclass(kind, torch.nn.Module) else ():
            self.visit(attributes.get(table), route)
        reach.dicts.append(attributes)
        for name, item in items_of(attributes):
            if type(item) not in _ATOMS:
                self.visit(item, route_to(name))

    def _function(self, function: types.FunctionType, route: AccessPath) -> None:
        raise NotImplementedError

    def _class(self, cls: type, route: AccessPath) -> None:
        raise NotImplementedError

    def _module(self, module: types.ModuleType, route: AccessPath) -> None:
        raise NotImplementedError

    def _standard(self, value: Any, route: AccessPath) -> None:
        """An instance of a class of the standard library."""
        raise NotImplementedError

    def _long(self, value: Any, route: AccessPath) -> None:
        raise NotImplementedError

    def _opaque(self, value: Any, route: AccessPath) -> None:
        """Its state is out of Python's sight."""
        raise NotImplementedError


def _triton_kernels() -> list[type]:
    """No graph holds what one does, and it keeps its module's globals and caches of its own."""
    base = getattr(sys.modules.get("triton.runtime"), "KernelInterface", None)
    return [] if base is None else [base]


@functools.lru_cache(maxsize=4096)
def _is_users(kind: type) -> bool:
    return issubclass(kind, torch.nn.Module) or not is_library(file_of(kind))
