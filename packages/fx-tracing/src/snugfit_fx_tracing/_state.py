"""A snapshot of the model's Python state: to undo a trace, and to notice that a graph is out of date."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch

from snugfit._call import objects
from snugfit_fx_tracing._reach import MISSING, Binding, Reach

_traits = attrgetter("shape", "dtype", "device", "requires_grad", "__class__")

Change = tuple[Any, Any]
"""A `Binding` and its new value, or a sequence and its new items."""


class Snapshot:
    """The contents of everything reached, to compare and put back after one trace."""

    def __init__(self, reach: Reach) -> None:
        tables = [*reach.dicts, *(each for each in reach.long if isinstance(each, dict))]
        sequences = [*reach.sequences, *(each for each in reach.long if not isinstance(each, dict))]
        self._dicts = [(table, dict(dict.items(table))) for table in tables]
        self._sequences = [(each, objects.read(each)) for each in sequences if not isinstance(each, tuple)]
        self._bindings = [(binding, binding.get()) for binding in reach.bindings]
        self._arrays = [(array, array.copy()) for array in reach.arrays if array.nbytes <= 1 << 24]
        self.changed_an_array = False

    def undo(self) -> list[Change]:
        """Puts everything back, and returns what had changed."""
        changes: list[Change] = []
        for table, before in self._dicts:
            if len(table) != len(before) or not all(map(is_, dict.values(table), before.values())):
                keys = [*before, *(key for key in table if key not in before)]
                now = {key: dict.get(table, key, MISSING) for key in keys}
                edits = [(Binding(table, k), v) for k, v in now.items() if v is not before.get(k, MISSING)]
                changes += edits
                contents = objects.read(table)
                attributes = contents.values[len(table) :]
                objects.write(
                    table, contents._replace(keys=tuple(before), values=[*before.values(), *attributes])
                )
        for sequence, contents in self._sequences:
            after = objects.read(sequence)
            if len(after.values) != len(contents.values) or not all(map(is_, after.values, contents.values)):
                changes.append((sequence, after))
                objects.write(sequence, contents)
        for binding, value in self._bindings:
            if binding.get() is not value:
                changes.append((binding, binding.get()))
                binding.set(value)
        for array, copy in self._arrays:
            if array.tobytes() != copy.tobytes():
                array[...], self.changed_an_array = copy, True
        return changes


class StateGuard:
    """Checks, in C loops, that all is as it was but for the values and identities of tensors.

    Tensors are read from their places on every call, so a replaced weight is simply used.
    """

    def __init__(self, reach: Reach) -> None:
        self._empty = [each for each in (*reach.dicts, *reach.sequences) if _is_plain_and_empty(each)]
        self._dicts = [each for each in reach.dicts if not _is_plain_and_empty(each)]
        self._sequences = [each for each in reach.sequences if not _is_plain_and_empty(each)]
        self._keyed = [each for each in self._dicts if "_parameters" not in dict.keys(each)]
        self._sized = [*self._dicts, *self._sequences, *reach.long]
        self._bindings, self._arrays = reach.bindings, reach.arrays
        self._instances, self._classes = reach.instances, list(map(type, reach.instances))
        values = self._read()
        self._is_tensor = [isinstance(value, torch.Tensor) for value in values]
        self._is_other = [not flag for flag in self._is_tensor]
        self._others = list(compress(values, self._is_other))
        self._lengths, self._sums = list(map(len, self._sized)), self._checksums()
        tensors = list(compress(values, self._is_tensor))
        self.has_lazy_weights = any(map(torch.nn.parameter.is_lazy, tensors))
        self._traits = None if self.has_lazy_weights else list(map(_traits, tensors))

    def tensors(self) -> list[torch.Tensor]:
        return list(compress(self._read(), self._is_tensor))

    def check(self) -> list[torch.Tensor] | None:
        """The model's tensors, always in one order; None if anything else has changed."""
        if any(self._empty) or list(map(len, self._sized)) != self._lengths:
            return None
        if list(map(type, self._instances)) != self._classes:
            return None
        values = self._read()
        if not all(map(is_, compress(values, self._is_other), self._others)):
            others = list(compress(values, self._is_other))
            if not all(map(_is_equivalent, others, self._others)):
                return None
        tensors = list(compress(values, self._is_tensor))
        try:
            same = list(map(_traits, tensors)) == self._traits
        except (AttributeError, RuntimeError):
            return None
        return tensors if same and self._checksums() == self._sums else None

    def _read(self) -> list[Any]:
        values: Callable[[Any], Any] = dict.values
        parts: Sequence[Any] = (*map(values, self._dicts), *self._keyed, *self._sequences)
        return [*chain.from_iterable(parts), *map(Binding.get, self._bindings)]

    def _checksums(self) -> list[Any]:
        return [(a.shape, a.dtype, zlib.crc32(np.ascontiguousarray(a).tobytes())) for a in self._arrays]


def _is_plain_and_empty(container: Any) -> bool:
    return type(container) is objects.base_of(type(container)) and not container


def _is_equivalent(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, objects.SCALARS) and repr(a) == repr(b))
