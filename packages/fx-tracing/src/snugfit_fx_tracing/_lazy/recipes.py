"""How a value is made, as an immutable graph, and the replay of that graph on the CPU.

Each write to a storage gives it new `StorageContents`, which name the `InitStep` that wrote them. A step
reads `InitRecipe`s: contents, seen through a tensor's layout. Views are therefore not steps. To make a value,
its steps run in their first order, so a write can reuse the memory of the contents that it replaces.

Nothing here refers to a recorded tensor, so a recipe outlives its model and never keeps it alive.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import FileRange, file_ranges, objects
from snugfit_fx_tracing._lazy import _torch_private as private

Span = tuple[int, int]
_Key = tuple[int, int]
_CLOCK = count()
_PROCESS_STATE = threading.RLock()
"""Held by a step that depends on the default dtype or the global generator, which all threads share."""


@dataclass(frozen=True, slots=True)
class ViewLayout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int
    conjugate: bool = False
    negative: bool = False

    @classmethod
    def of(cls, t: torch.Tensor) -> ViewLayout:
        offset, nbytes = int(t.storage_offset()), t.untyped_storage().nbytes()
        return cls(t.dtype, tuple(t.shape), t.stride(), offset, nbytes, t.is_conj(), t.is_neg())

    @property
    def span(self) -> Span:
        """From the first byte to just past the last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        length = reach + 1 if math.prod(self.shape) else 0
        return self.offset * self.dtype.itemsize, (self.offset + length) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Every byte of the span belongs to exactly one element."""
        axes = sorted(axis for axis in zip(self.strides, self.shape, strict=True) if axis[1] != 1)
        return all(stride == math.prod(size for _, size in axes[:at]) for at, (stride, _) in enumerate(axes))

    @property
    def is_whole(self) -> bool:
        return self.span == (0, self.storage_bytes) and self.is_dense

    def on_meta(self) -> torch.Tensor:
        return self.over(torch.empty(self.storage_bytes, dtype=torch.uint8, device="meta").untyped_storage())

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        if (before := storage.nbytes()) < self.storage_bytes:  # After `resize_`.
            storage.resize_(self.storage_bytes)
            storage[before:].fill_(0)
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        private.clear_version(tensor)
        tensor = tensor.conj() if self.conjugate else tensor
        return private.negated(tensor) if self.negative else tensor


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class StorageContents:
    """The bytes of one storage at one time. With no step, they are zeros."""

    step: InitStep | None = None
    key: _Key = field(default_factory=lambda: (next(_CLOCK), 0))
    unknown: tuple[Span, ...] = ()
    why: str = ""
    """Why those bytes are unknown. It completes a sentence that begins with a tensor's name."""

    @classmethod
    def lost(cls, why: str, storage_bytes: int) -> StorageContents:
        return cls(unknown=((0, storage_bytes),), why=why)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class InitRecipe:
    contents: StorageContents
    layout: ViewLayout

    @property
    def problem(self) -> str | None:
        start, end = self.layout.span
        lost = any(max(start, low) < min(end, high) for low, high in self.contents.unknown)
        return self.contents.why if lost else None

    @property
    def file_ranges(self) -> Sequence[FileRange]:
        step = self.contents.step
        return file_ranges(step.function) if step and step.returns == (self.layout,) else ()

    def __call__(self) -> torch.Tensor:
        """The value, on the CPU, in memory of its own."""
        if self.problem:
            raise SnugfitError(f"The value of a tensor of shape {self.layout.shape} {self.problem}.")
        with private.unobserved():
            value = self.layout.over(replay(self.contents))
            return value if self.layout.is_whole else value.clone()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class InitStep:
    """One call. Its outputs are the storages that it writes, and then those that it returns."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    writes: tuple[StorageContents, ...] = ()
    returns: tuple[ViewLayout | None, ...] = ()
    """For each tensor in the result; None for one that shares the storage of an argument."""
    seed: int | None = None
    """Goes into the argument `generator` if there is one, and else into the global generator."""
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    time: int = field(default_factory=lambda: next(_CLOCK))

    @property
    def reads(self) -> list[StorageContents]:
        return [recipe.contents for recipe in private.instances(self.arguments, InitRecipe)]

    def output(self, index: int, unknown: tuple[Span, ...] = (), why: str = "") -> StorageContents:
        return StorageContents(self, (self.time, index), unknown, why)

    def call(self, arguments: dict[str, Any]) -> Any:
        generator = None if self.seed is None else private.seeded_generator(self.seed)
        if generator is not None and "generator" in arguments:
            arguments, generator = arguments | {"generator": generator}, None
        if generator is None and not self.returns:
            return self.function(**arguments)
        with (
            _PROCESS_STATE,
            _default_dtype(self.default_dtype if self.returns else torch.get_default_dtype()),
        ):
            if generator is None:
                return self.function(**arguments)
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(generator.get_state())
                return self.function(**arguments)


def made_by(function: Callable[[], torch.Tensor], layout: ViewLayout) -> InitRecipe:
    """`function` returns a new tensor of that shape on each call."""
    return InitRecipe(InitStep(function, {}, returns=(layout,)).output(0), layout)


def replay(contents: StorageContents) -> torch.UntypedStorage:
    steps = _steps_behind(contents)
    last_read = {read.key: step for step in steps for read in step.reads}
    storages: dict[_Key, torch.UntypedStorage] = {}
    for step in steps:
        _run(step, storages)
        for key in [key for key in storages if key != contents.key and last_read.get(key, step) is step]:
            del storages[key]
    return storages[contents.key] if contents.step else _zeros(0)


def _steps_behind(contents: StorageContents) -> list[InitStep]:
    found = objects.reachable(contents.step, lambda step: [each.step for each in step.reads] if step else ())
    return sorted(filter(None, found), key=lambda step: step.time)


def _run(step: InitStep, storages: dict[_Key, torch.UntypedStorage]) -> None:
    def tensor_for(recipe: InitRecipe) -> torch.Tensor:
        if recipe.contents.step is None and recipe.contents.key not in storages:
            storages[recipe.contents.key] = _zeros(recipe.layout.storage_bytes)
        return recipe.layout.over(storages[recipe.contents.key])

    result = step.call(private.substitute(step.arguments, InitRecipe, tensor_for))
    for index, before in enumerate(step.writes):
        storages[step.time, index] = storages.pop(before.key)
    returned = zip(private.instances(result, torch.Tensor), step.returns, strict=False)
    for index, (tensor, layout) in enumerate(returned, len(step.writes)):
        if layout is None:
            continue
        storage = tensor.untyped_storage()
        # A CPU kernel need not choose the strides that the meta kernel did.
        if ViewLayout.of(tensor) != layout or any(storage is other for other in storages.values()):
            storage = _zeros(layout.storage_bytes)
            if layout.storage_bytes and tensor.numel():
                layout.over(storage).copy_(tensor)
        storages[step.time, index] = storage


def _zeros(nbytes: int) -> torch.UntypedStorage:
    return torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    if dtype != before:
        torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        if dtype != before:
            torch.set_default_dtype(before)
