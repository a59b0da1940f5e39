"""A snapshot of the model's Python state: to undo a trace, and to notice that a graph is out of date."""

import pickle
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch

from snugfit.internal.calls import objects
from snugfit_fx_tracing._guards.reach import (
    MISSING,
    RANDOM_STATES,
    Binding,
    Reach,
    View,
    items_of,
    keys_of,
    table_of,
    values_of,
)
from snugfit_fx_tracing._guards.replaced import by_contents

_traits = attrgetter("shape", "dtype", "device", "requires_grad", "__class__")

Change = tuple[Any, Any]
"""A `Binding` and its new value, or a sequence and its new items."""


class Snapshot:
    """The contents of everything reached, to compare and put back after one trace."""

    def __init__(self, reach: Reach) -> None:
        tables = [*reach.dicts, *(each for each in reach.long if issubclass(type(each), dict))]
        sequences = [*reach.sequences, *(each for each in reach.long if not isinstance(each, dict))]
        self._dicts = [(table, dict(items_of(table))) for table in tables]
        self._sequences = [(each, objects.read(each)) for each in sequences if not isinstance(each, tuple)]
        self._bindings = [(binding, binding.get()) for binding in reach.bindings]
        self._namespaces = [(each, set(table_of(each))) for each in reach.namespaces]
        self._arrays = [(array, array.copy()) for array in reach.arrays if array.nbytes <= 1 << 24]
        self._generators = [
            (each, read, write, read(each))
            for each in reach.generators
            for kind, (read, write) in RANDOM_STATES.items()
            if isinstance(each, kind)
        ]
        self.gap: str | None = None
        """A change that was undone, but cannot be made again without running the model's Python."""

    def undo(self) -> list[Change]:
        """Puts everything back, and returns what had changed."""
        changes: list[Change] = []
        for table, before in self._dicts:
            changes += _undo_table(table, before)
        for generator, read, write, state in self._generators:
            if pickle.dumps(read(generator)) != pickle.dumps(state):
                write(generator, state)
                self.gap = "the call draws from a random generator of its own"
        for sequence, contents in self._sequences:
            after = objects.read(sequence)
            if len(after.values) != len(contents.values) or not all(map(is_, after.values, contents.values)):
                changes.append((sequence, after))
                objects.write(sequence, contents)
        for binding, value in self._bindings:
            if binding.get() is not value:
                changes.append((binding, binding.get()))
                binding.set(value)
        for namespace, names in self._namespaces:
            for name in table_of(namespace).keys() - names:
                value = (binding := Binding(namespace, name)).get()
                if not name.startswith("__") and not issubclass(type(value), ModuleType):
                    changes.append((binding, value))
                    binding.set(MISSING)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...], self.gap = copy, "the call changes a NumPy array"
        return changes


def _undo_table(table: dict[Any, Any], before: dict[Any, Any]) -> list[Change]:
    now = dict(items_of(table))
    if len(now) == len(before) and all(map(is_, (*now, *now.values()), (*before, *before.values()))):
        return []
    contents = objects.read(table)
    attributes = contents.values[len(now) :]
    objects.write(table, contents._replace(keys=tuple(before), values=[*before.values(), *attributes]))
    if list(now) != [key for key in {**before, **now} if key in now]:
        return [(table, contents)]  # Assignments alone would not give this order.
    after = {key: now.get(key, MISSING) for key in {**before, **now}}
    return [(Binding(table, key), new) for key, new in after.items() if new is not before.get(key, MISSING)]


class StateGuard:
    """Checks, in C loops, that all is as it was but for the values and identities of tensors.

    Tensors are read from their places on every call, so a replaced weight is simply used.
    """

    def __init__(self, reach: Reach, replaced: Iterable[Binding] = ()) -> None:
        """`replaced` hold containers that the call puts new ones in place of, and does no more with."""
        reach, self._replaced = by_contents(reach, replaced)
        containers = [*reach.dicts, *reach.sequences]
        self._empty = [each for each in containers if _is_plain_and_empty(each)]
        dicts = [each for each in reach.dicts if not _is_plain_and_empty(each)]
        sequences = [_without_own_code(each) for each in reach.sequences if not _is_plain_and_empty(each)]
        self._sized = [*map(dict.keys, dicts), *sequences, *reach.views, *map(table_of, reach.namespaces)]
        self._sized += map(_without_own_code, reach.long)
        self._lengths = list(map(len, self._sized))
        # Views follow their dicts, so they are made once. A module's own keys change only with its values.
        keys = [keys_of(each) for each in dicts if "_parameters" not in dict.keys(each)]
        parts = [*map(values_of, dicts), *keys, *sequences, *reach.views]
        self._containers = dicts, [each for each in reach.sequences if not _is_plain_and_empty(each)], parts
        self._plain = [part for part in parts if not any(map(objects.is_tensor, part))]
        self._mixed = [part for part in parts if any(map(objects.is_tensor, part))]
        self._bindings, self._arrays = _Bindings(reach.bindings), [*reach.arrays]
        self._instances, self._classes = [*reach.instances], list(map(type, reach.instances))
        values = self._read_mixed()
        self._is_tensor = list(map(objects.is_tensor, values))
        self._is_other = [not flag for flag in self._is_tensor]
        self._others, self._sums = list(self._read_others(values)), self._checksums()
        tensors = self.tensors()
        # What is stored on a tensor, such as a scale, goes with it when the tensor is replaced.
        self._is_annotated = [bool(vars(tensor)) for tensor in tensors]
        self._annotations = list(map(vars, compress(tensors, self._is_annotated)))
        self._traits = None if any(map(torch.nn.parameter.is_lazy, tensors)) else list(map(_traits, tensors))

    def tensors(self) -> list[torch.Tensor]:
        return list(compress(self._read_mixed(), self._is_tensor))

    def check(self) -> list[torch.Tensor] | None:
        """The model's tensors, always in one order; None if anything else has changed."""
        if any(self._empty) or list(map(len, self._sized)) != self._lengths:
            return None
        if list(map(type, self._instances)) != self._classes:
            return None
        try:
            values = self._read_mixed()
        except ValueError:  # A closure's variable was deleted.
            return None
        if not (all(map(is_, self._read_others(values), self._others)) or self._are_equivalent(values)):
            return None
        tensors = list(compress(values, self._is_tensor))
        try:
            unchanged = list(map(_traits, tensors)) == self._traits
            unchanged &= all(map(is_, map(vars, compress(tensors, self._is_annotated)), self._annotations))
        except (AttributeError, RuntimeError, TypeError):
            return None
        return tensors if unchanged and self._checksums() == self._sums else None

    def what_changed(self) -> tuple[Any, Any] | None:
        """Once `check` has failed: a container or a binding's owner, and a key in it if there is one."""
        dicts, sequences, parts = self._containers
        lengths = zip([*dicts, *sequences], self._sized, self._lengths, strict=False)
        resized = [*filter(None, self._empty), *(each for each, now, then in lengths if len(now) != then)]
        if resized or list(map(len, self._sized)) != self._lengths:
            return (resized[0], None) if resized else None
        owners = dict(zip(map(id, parts), dicts, strict=False))

        def places(group: list[Any]) -> Iterator[tuple[Any, Any] | None]:
            for part in group:
                owner = owners.get(id(part))
                yield from (None for _ in part) if owner is None else ((owner, key) for key in keys_of(owner))

        mixed = [*places(self._mixed), *self._bindings.places]
        others = chain(places(self._plain), compress(mixed, self._is_other))
        with suppress(ValueError, AttributeError, RuntimeError, TypeError):  # As in `check`.
            values = self._read_mixed()
            for place, now, then in zip(others, self._read_others(values), self._others, strict=True):
                if now is not then and not _is_equal(now, then) and id(then) not in self._replaced:
                    return place
            tensors = compress(zip(mixed, values, strict=True), self._is_tensor)
            for (place, tensor), traits in zip(tensors, self._traits or (), strict=True):
                if not objects.is_tensor(tensor) or _traits(tensor) != traits:
                    return place
        return None

    def _are_equivalent(self, mixed: list[Any]) -> bool:
        # A list, as another thread could change a dict between two calls of a Python function.
        others = list(self._read_others(mixed))
        changed = compress(zip(others, self._others, strict=False), map(is_not, others, self._others))
        return all(
            sum(map(is_, others, repeat(now))) == 1
            if id(before) in self._replaced
            else _is_equal(now, before)
            for now, before in changed
        )

    def _read_mixed(self) -> list[Any]:
        return [*chain.from_iterable(self._mixed), *self._bindings.read()]

    def _read_others(self, mixed: list[Any]) -> Iterator[Any]:
        return chain.from_iterable([*self._plain, compress(mixed, self._is_other)])

    def _checksums(self) -> list[Any]:
        return [(a.shape, a.dtype, zlib.crc32(np.ascontiguousarray(a).tobytes())) for a in self._arrays]


def tensors_in(reach: Reach) -> list[torch.Tensor]:
    items = chain(*map(values_of, reach.dicts), *map(_without_own_code, reach.sequences))
    return list(filter(objects.is_tensor, chain(items, map(Binding.get, reach.bindings))))


class _Bindings:
    """Reads many bindings, most of them in C loops."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        groups: dict[Any, list[Binding]] = {dict.get: [], MappingProxyType.get: [], getattr: [], None: []}
        for binding in bindings:
            groups[_reader_of(binding)].append(binding)
        self._others = groups.pop(None)
        self._in_order = [*self._others, *chain.from_iterable(groups.values())]
        self._groups = [
            (read, [table_of(each.owner) for each in group], [each.name for each in group])
            for read, group in groups.items()
        ]

    @property
    def places(self) -> list[tuple[Any, Any]]:
        return [(each.owner, each.name) for each in self._in_order]

    def read(self) -> list[Any]:
        values = list(map(Binding.get, self._others))
        for read, owners, names in self._groups:
            values += map(read, owners, names, repeat(MISSING))
        return values


def _reader_of(binding: Binding) -> Any:
    kind = type(binding.owner)
    if kind is FunctionType or (kind is CellType and binding.get() is not MISSING):
        return getattr
    return dict.get if kind is dict else MappingProxyType.get if issubclass(kind, type) else None


def _without_own_code(container: Any) -> Any:
    """A subclass may refuse `len`, or iterate over something else."""
    base: Any = objects.base_of(type(container))
    if type(container) is base:
        return container
    return keys_of(container) if issubclass(base, dict) else View(base.__iter__, container)


def _is_plain_and_empty(container: Any) -> bool:
    return type(container) is objects.base_of(type(container)) and not container


def _is_equal(a: Any, b: Any) -> bool:
    return type(a) is type(b) and objects.is_scalar(type(a)) and repr(a) == repr(b)
