"""The derivative of one call, as operators in a graph."""

from __future__ import annotations

from snugfit_meta_prop._derivatives import (
    activations,
    attention,
    dropout,
    kernels,
    losses,
    norms,
    products,
    shapes,
    windows,
)
from snugfit_meta_prop._derivatives.table import DERIVATIVES, Form, Linearised, Site
from snugfit_meta_prop._derivatives.traced import traced

__all__ = [
    "Form",
    "Linearised",
    "Site",
    "activations",
    "attention",
    "dropout",
    "kernels",
    "linearise",
    "losses",
    "norms",
    "products",
    "shapes",
    "windows",
]


def linearise(site: Site) -> Linearised | None:
    """None where the derivative cannot be spelled out, so that autograd itself must take it."""
    own = DERIVATIVES.get(site.call.op)
    return (own and own(site)) or traced(site)
