"""The Python state that a call depends on.

A walk from the call finds its objects before it runs. What its code reads cannot be found that way, so each
piece of code is added as it first runs, with its globals, defaults and closure. That is before the code can
change them, so they can still be undone.

| Whose code | What is watched |
|---|---|
| The user's | All that its variables lead to. A trace's changes are undone |
| An installed package's | Its variables, and a few levels below them |
| Torch's | Which functions and classes its variables name, as they may be patched |

Of a Python module, or of a *context* such as a trainer, only the attributes that such code names are watched.
"""

import gc
import importlib.util
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch

from snugfit.internal.calls import objects, patched_names
from snugfit.internal.plugins import manager
from snugfit_fx_tracing._guards.code import names_in, with_nested
from snugfit_fx_tracing._guards.reach import MISSING, Reach, View
from snugfit_fx_tracing._guards.walk import UNLIMITED, AccessPath, Walk
from snugfit_fx_tracing._provenance import Author, author_of, file_of, is_library
from snugfit_fx_tracing._torch_private import variables_with_results

# A registry, its table of functions, and one of those. Further down lie other models and whole caches.
_LIBRARY_DEPTH = 3
_DEPTHS = {Author.USER: UNLIMITED, Author.PACKAGE: _LIBRARY_DEPTH}
_EAGER_METHODS = ("__call__", "__getattr__")
# Tracing and planning change the state of these.
_USED_BY_PLANNING = ("linecache", "sympy", "warnings")
# An autocast that decorates a function keeps there what it is to restore, which differs under a trace.
_SET_ON_ENTRY = frozenset({"prev", "prev_cache_enabled", "prev_fastdtype"})
_ANY_NAME = "<any attribute>"
_WRAPPERS = (staticmethod, classmethod)
# Checking this many items by identity takes about 30 ms.
_MOST_ITEMS = 1_000_000


class Dependencies(Walk):
    def __init__(self, roots: Iterable[Any], excluded: Iterable[Any] = ()) -> None:
        super().__init__(excluded)
        self.blind_spots: list[str] = []
        """What the call reads that no guard can see."""
        self.settings: list[View] = []
        """Those of torch that it reads. They are watched as they stand outside the call."""
        self._functions: defaultdict[int, list[tuple[types.FunctionType, AccessPath]]] = defaultdict(list)
        """By the id of their code, until that has run."""
        self._ran: set[int] = set()
        self._nested: set[int] = set()
        """Code whose functions the call itself makes."""
        self._files: set[str] = set()
        self._words, self._own_words, self._foreseen_words = set[str](), set[str](), set[str]()
        self._computes_names = False
        self._imports: set[str] = set()
        self._modules: list[tuple[dict[str, Any], AccessPath]] = []
        self._context_types = tuple(chain.from_iterable(manager().hook.snugfit_context_types()))
        self._contexts: list[tuple[dict[str, Any], AccessPath, set[str]]] = []
        """Each with the names that are watched already."""
        self._library_classes: list[type] = []
        self._if_used: list[tuple[Callable[[], bool], Callable[[], None]]] = []
        self._torch_code: list[tuple[types.CodeType, dict[str, Any]]] = []
        self._patched = patched_names()
        for root in roots:
            self.visit(root, AccessPath())

    def ran(self, code: types.CodeType, table: dict[str, Any]) -> None:
        """`code` is about to run for the first time, with `table` for its globals."""
        author = author_of(code, table)
        is_new_file = code.co_filename not in self._files
        self._files.add(code.co_filename)
        if author is Author.TORCH:
            self._torch_code.append((code, table))
            # Only as the call found them: a cache that it turns on itself is gone by its end.
            for name in variables_with_results(table) if is_new_file else ():
                self.bind(table, name, AccessPath().variable(name))
        elif author in _DEPTHS:
            if author is Author.USER:
                self._find_function(code, table)
                self._own_words |= names_in(code).words
                self._computes_names |= names_in(code).computes_names
            self._enter(code, table, author)

    def imported(self, name: str) -> None:
        self._imports.add(name)

    def found(self) -> tuple[Reach, Reach]:
        while True:
            self._follow_modules()
            self._follow_contexts()
            for entry in [entry for entry in self._if_used if entry[0]()]:
                self._if_used.remove(entry)
                entry[1]()
            if not self._waiting:
                return super().found()
            while self._waiting:
                self._expand(*self._waiting.popleft())

    def finish(self) -> None:
        """Adds what a trace does not change, and so need not be looked at while it runs."""
        outside_torch = set(self._words)
        self._contexts.clear()  # Torch's code does not read them.
        for code, table in self._torch_code:
            self._enter(code, table, Author.TORCH)
        for view in self.settings:
            self.watch(view)
        # No tensor leads the walk to its class, and an operator such as `@` names no method.
        for name in dir(torch.Tensor):
            is_used = name in self._words or name.startswith("__")
            if is_used and (id(torch.Tensor), name) not in self._patched:
                self.bind(torch.Tensor, name, AccessPath(name, name, False, 0))
        while self._library_classes or self._waiting:
            while self._waiting:
                self._expand(*self._waiting.popleft())
            classes, self._library_classes = self._library_classes, []
            for cls in classes:
                self._found[False].namespaces.append(cls)
                for name in vars(cls).keys() & self._words:
                    # Python's own tables, such as a dataclass's fields, are long and do not change.
                    is_table = name.startswith("__") and not callable(vars(cls)[name])
                    # Torch keeps books on its classes: once it has compiled, a table of all modules.
                    is_torchs = cls.__module__.startswith("torch.") and name not in outside_torch
                    self._bind_in_library(cls, name, 0 if is_table or is_torchs else _LIBRARY_DEPTH - 1)

    def _enter(self, code: types.CodeType, table: dict[str, Any], author: Author) -> None:
        self._ran.add(id(code))
        self._nested.update(map(id, code.co_consts))
        self._words.update(names_in(code).words, [code.co_name])
        for function, route in self._functions.pop(id(code), ()):
            self._open(function, route)
        self._variables(code, table, author)

    def _variables(self, code: types.CodeType, table: dict[str, Any], author: Author) -> None:
        names = names_in(code)
        if author is not Author.USER:
            for variable in table.keys() & names.variables:
                self._library_chain(table, variable, names.words, _DEPTHS.get(author, 0))
            return
        self._foreseen_words |= names.words
        for variable in names.variables:
            if self.bind(table, variable, AccessPath().variable(variable)) is MISSING:
                self._bind_in_library(vars(sys.modules["builtins"]), variable, _LIBRARY_DEPTH)
        if "globals" in names.variables:
            self._computes_names = True
            self._modules.append((table, AccessPath()))
        for name in names.imports:
            with suppress(ImportError):
                self._imports.add(importlib.util.resolve_name(name, table.get("__package__")))
        self._imports.update(word for word in sys.modules.keys() & names.words if word not in code.co_names)

    def _library_chain(self, table: dict[str, Any], name: str, words: frozenset[str], depth: int) -> None:
        """`torch.nn.functional.gelu`, or `settings.SCALE`, as far as one piece of code spells it out."""
        waiting, seen = [(table, name, depth)], {id(table)}
        while waiting:
            table, name, depth = waiting.pop()
            value = self._bind_in_library(table, name, depth)
            if issubclass(type(value), types.ModuleType) and id(inner := vars(value)) not in seen:
                seen.add(id(inner))
                depth = min(depth, _DEPTHS.get(author_of(None, inner), 0))
                waiting += [(inner, word, depth) for word in inner.keys() & words]

    def _bind_in_library(self, owner: Any, name: str, depth: int) -> Any:
        """At a depth of 0 only code is watched: torch's own flags come and go as it works."""
        value = (vars(owner) if issubclass(type(owner), type) else owner).get(name)
        is_code = callable(value) or issubclass(type(value), types.ModuleType)
        if (depth or is_code) and (id(owner), name) not in self._patched and value is not sys.modules:
            self.bind(owner, name, AccessPath(name, name, False, depth))
        return value

    def _find_function(self, code: types.CodeType, table: dict[str, Any]) -> None:
        """A frame does not say which function it runs. One that the walk has not met is kept by a library."""
        is_generated = code.co_filename == "<string>" and table.get("__name__") != "__main__"
        if not (
            is_generated or any(id(code) in known for known in (self._functions, self._nested, self._ran))
        ):
            for function in gc.get_referrers(code):
                if type(function) is types.FunctionType:
                    self.visit(function, AccessPath())

    def _function(self, function: types.FunctionType, route: AccessPath) -> None:
        code, table = function.__code__, function.__globals__
        self._expect(function, route)
        if not route.is_own:
            return
        # The model's weights must be known before it runs, so the walk goes on into code that may run.
        if author_of(code, table) is Author.USER:
            self._open(function, route)
            for each in with_nested(code):
                self._variables(each, table, Author.USER)
            return
        self.visit(vars(function), route.watched(_LIBRARY_DEPTH))
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            held = self.bind(cell, "cell_contents", route.watched(), follow=False)
            if callable(held) or objects.is_tensor(held):  # It wraps the user's model or function.
                self.bind(cell, "cell_contents", route.variable(variable))

    def _expect(self, function: types.FunctionType, route: AccessPath) -> None:
        if id(function.__code__) in self._ran:
            self._open(function, route)
        else:
            self._functions[id(function.__code__)].append((function, route))

    def _open(self, function: types.FunctionType, route: AccessPath) -> None:
        code = function.__code__
        author = author_of(code, function.__globals__)
        route = AccessPath(route.path, route.handle, author is Author.USER, _DEPTHS.get(author, 0))
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self.bind(function, name, route)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.visit(self.bind(cell, "cell_contents", route.variable(variable)), route.variable(variable))
        if route.is_own:
            self.visit(vars(function), route)

    def _class(self, cls: type, route: AccessPath) -> None:
        if not cls.__flags__ & objects.HEAP_TYPE or issubclass(cls, objects.Sealed):
            return
        if str(cls.__module__).partition(".")[0] in _USED_BY_PLANNING:
            return
        if is_library(file_of(cls)):
            self._library_classes.append(cls)
            if route.is_own and "forward" in vars(cls):
                self.bind(cls, "forward", route.variable("forward"))
        else:
            self._found[route.is_own].namespaces.append(cls)
            for name, member in vars(cls).items():
                function = getattr(member, "__func__", member) if type(member) in _WRAPPERS else member
                if not name.startswith(("__", "_abc_")) or name in _EAGER_METHODS:
                    self.bind(cls, name, route.variable(name))
                elif type(function) is types.FunctionType:
                    # `__init__` may name data sets and open files, and it seldom runs in a call.
                    self.bind(cls, name, route, follow=False)
                    self._expect(function, route.variable(name))
        for parent in (*cls.__bases__, type(cls)):
            self.visit(parent, route)

    def _module(self, module: types.ModuleType, route: AccessPath) -> None:
        table = vars(module)
        if route.depth > UNLIMITED // 2 or (route.depth and author_of(None, table) is Author.USER):
            self._modules.append((table, route))
            self._found[route.is_own].namespaces += [table] * (author_of(None, table) is Author.USER)

    def _follow_modules(self) -> None:
        """Watching all of a module would trace the call again whenever a script's loop counter changed."""
        for name in self._imports & sys.modules.keys():
            self._imports.remove(name)
            for each in (name, name.partition(".")[0]):
                self.visit(
                    self.bind(sys.modules, each, AccessPath().watched(), follow=False), AccessPath(each, each)
                )
        for table, route in self._modules:
            if author_of(None, table) is not Author.USER:
                for name in table.keys() & self._foreseen_words:
                    if issubclass(type(table[name]), types.ModuleType):
                        self.visit(table[name], route.item(name))
                    self._bind_in_library(table, name, 0 if _is_bookkeeping(table, name) else _LIBRARY_DEPTH)
                continue
            names = table.keys() & (self._words if route.handle not in self._foreseen_words else set())
            names |= table.keys() if self._computes_names else table.keys() & self._foreseen_words
            for name in sorted(names):
                if not name.startswith("__"):
                    self.bind(table, name, route.variable(name))

    def _attributes(self, value: Any, route: AccessPath) -> None:
        is_autocast = issubclass(type(value), torch.autocast)
        if not (is_autocast or issubclass(type(value), self._context_types)) or objects.slots_of(type(value)):
            super()._attributes(value, route)
            return
        self.visit(type(value), route.variable(""))
        self._found[route.is_own].instances.append(value)
        if is_autocast:
            for name in sorted(vars(value).keys() - _SET_ON_ENTRY):
                self.bind(vars(value), name, route.item(name))
        else:
            self._contexts.append((vars(value), route, set()))

    def _follow_contexts(self) -> None:
        """A name that is missing is watched too, as the call may ask for it or set it."""
        for table, route, followed in self._contexts:
            names = self._words | ({*table, _ANY_NAME} if self._computes_names else set())
            for name in sorted(names - followed):
                if name == _ANY_NAME:
                    self._found[route.is_own].namespaces.append(table)
                else:
                    self.bind(table, name, route.item(name)._replace(handle=name))
            followed |= names

    def _standard(self, value: Any, route: AccessPath) -> None:
        """Other threads keep changing a queue or an executor, so it counts only if the call uses it."""
        files, names = set(map(file_of, type(value).__mro__)), objects.read(value).attributes
        self._if_used.append(
            (
                lambda: (
                    route.handle in self._words
                    and not (self._files.isdisjoint(files) and self._own_words.isdisjoint(names))
                ),
                lambda: self._attributes(value, route.watched()),
            )
        )

    def _long(self, value: Any, route: AccessPath) -> None:
        def watch_items() -> None:
            if objects.base_of(type(value)).__len__(value) > _MOST_ITEMS:  # type: ignore[union-attr]
                self.blind_spots.append(f"{route.path!r}, which has over {_MOST_ITEMS:,} items")
            else:
                self._items(value, route.watched())

        if route.depth > UNLIMITED // 2:
            self._if_used.append((lambda: self._is_named(route, self._words), watch_items))

    def _opaque(self, value: Any, route: AccessPath) -> None:
        kind = type(value)
        what = f"{route.handle or 'an argument'!r}, which holds a {kind.__module__}.{kind.__qualname__}"
        self._if_used.append(
            (lambda: self._is_named(route, self._own_words), lambda: self.blind_spots.append(what))
        )

    def _is_named(self, route: AccessPath, words: set[str]) -> bool:
        return route.handle in words or (not route.handle and bool(words))


def _is_bookkeeping(table: dict[str, Any], name: str) -> bool:
    """A module's variable that only happens to have the name of one of the model's, as `re._cache` may."""
    if str(table.get("__name__")).partition(".")[0] in _USED_BY_PLANNING:
        return True
    return name.startswith("_") and author_of(None, table) is Author.STANDARD
