"""The derivative of one call, as operators in a graph."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx

from snugfit import SnugfitError
from snugfit.internal.graphs import Emitter
from snugfit.internal.plugins import manager
from snugfit.plugin import Derivative
from snugfit_meta_prop._derivatives.traced import traced
from snugfit_meta_prop._tables.derivatives import DERIVATIVES, Form, Gradients, Linearised, Site


def linearise(site: Site) -> Linearised | None:
    """None where the derivative cannot be spelled out, so that autograd itself must take it."""
    return DERIVATIVES.get(site.call.op, _declared)(site) or traced(site)


def _declared(site: Site) -> Linearised | None:
    """What a plugin says."""
    is_custom = site.call.op.namespace != "aten"
    found: Derivative | None = manager().hook.snugfit_derivative(call=site.call) if is_custom else None
    if (rule := found.as_autograd if found and site.form is Form.EAGER else found) is None:
        return None
    emit, named = site.emit, site.named
    with _repeatable(emit):
        result, saved = rule.forward(emit, named) if rule.forward else (site.forward(),) * 2

    def pull_back(cotangents: Gradients) -> Gradients:
        with _repeatable(emit):
            made = rule.backward(emit, named, saved, cotangents, site.wanted)
        gradients = [made] if isinstance(made, fx.Node) else list(made)
        given = [each and emit.value(each)[::2] for each in gradients]
        expected = [each[::2] for each in site.call.inputs]
        if len(given) != len(expected) or any(a and a != b for a, b in zip(given, expected, strict=True)):
            raise SnugfitError(
                f"A plugin's derivative of {site.call.op} must give None or a gradient for each of "
                f"{expected}, but it gives {given}."
            )
        return gradients

    return Linearised(result, pull_back)


@contextmanager
def _repeatable(emit: Emitter) -> Iterator[None]:
    emit.stamp.repeatable = True
    try:
        yield
    finally:
        emit.stamp.repeatable = False
