"""The operators that give late symbols their values. `count` stands for the length of the result."""

from typing import Any

import torch
from torch import Tensor

from snugfit._sizes.conditions import CallValues
from snugfit._sizes.symbols import current_values

_LIBRARY = torch.library.Library("snugfit", "FRAGMENT")


def _learn(name: str, value: Any) -> None:
    values = current_values()
    assert isinstance(values, CallValues), "a graph with late symbols runs with the values of its call"
    values.learn(name, value)


def _nonzero(mask: Tensor, count: int, name: str) -> Tensor:
    found = mask.nonzero().T.contiguous()
    _learn(name, found.shape[1])
    return found


def _unique(source: Tensor, consecutive: bool, count: int, name: str) -> tuple[Tensor, ...]:
    function = torch.unique_consecutive if consecutive else torch.unique
    found = function(source, return_inverse=True, return_counts=True)
    _learn(name, len(found[0]))
    return tuple(each.contiguous() for each in found)


def _fake_unique(source: Tensor, consecutive: bool, count: int, name: str) -> tuple[Tensor, ...]:
    integers = (source.new_empty(shape, dtype=torch.int64) for shape in (source.shape, (count,)))
    return source.new_empty(count), *integers


def _read(source: Tensor, kind: str, name: str) -> None:
    _learn(
        name, source.item() if kind == "item" else repr(bool(source) if kind == "bool" else source.tolist())
    )


def _define(schema: str, real: Any, fake: Any) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"snugfit::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.snugfit, name).default


NONZERO = _define(
    "nonzero(Tensor mask, SymInt count, str name) -> Tensor",
    _nonzero,
    lambda mask, count, name: mask.new_empty((mask.ndim, count), dtype=torch.int64),
)
"""It has a row for each of the mask's dimensions."""
UNIQUE = _define(
    "unique(Tensor source, bool consecutive, SymInt count, str name) -> (Tensor, Tensor, Tensor)",
    _unique,
    _fake_unique,
)
READ = _define("read(Tensor source, str kind, str name) -> ()", _read, lambda *_: None)
LEARNING = {NONZERO, UNIQUE, READ}
"""Each runs once, in its place: a second run on tensors that were made again might count otherwise."""
