"""Defines operators that are written in Python and have no backward."""

from collections.abc import Callable

import torch

_LIBRARY = torch.library.Library("snugfit", "FRAGMENT")


def define(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> None:
    """`fake` gives the results' shapes, dtypes and strides."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"snugfit::{name}", fake, lib=_LIBRARY)
