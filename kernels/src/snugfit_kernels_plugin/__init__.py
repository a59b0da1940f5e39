"""The hooks that tell snugfit of the fused kernels. It stands apart, as `snugfit_kernels` imports torch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugfit.plugin import hookimpl

if TYPE_CHECKING:
    from snugfit.plugin import OpCall, Rates


def _fused() -> Any:
    return import_module("snugfit_kernels._fused")


@hookimpl
def snugfit_patterns() -> Any:
    return _fused().REWRITES


@hookimpl
def snugfit_axis_rules(call: OpCall) -> Any:
    return _fused().axes(call)


@hookimpl
def snugfit_cost(call: OpCall, rates: Rates) -> Any:
    return _fused().cost(call, rates)


@hookimpl
def snugfit_derivative(call: OpCall) -> Any:
    return _fused().derivative(call)
