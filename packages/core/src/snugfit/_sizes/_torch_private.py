"""Torch's symbolic shapes, which simplify expressions and note conditions. They take a second to import."""

from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

FUNCTIONS: Mapping[str, Any] = SYMPY_INTERP
"""The names that an expression's source may use, besides its symbols."""
symbolic_kernels: Any = enable_python_dispatcher
"""Inside it, operators on the meta device run the Python kernels, which take symbols."""
without_torch_function = torch._C.DisableTorchFunction


class _Printer(PythonPrinter):
    def _print_Not(self, condition: Any) -> str:
        return f"(not ({self._print(condition.args[0])}))"


class _Guards(list[Any]):
    def __init__(self, on_guard: Callable[[Any], object]) -> None:
        self._on_guard = on_guard

    def append(self, guard: Any) -> None:
        self._on_guard(guard)
        super().append(guard)


class Environment(ShapeEnv):
    def __init__(self, on_pin: Callable[[str], object], on_condition: Callable[[str], object]) -> None:
        """`on_pin` is told the name of a symbol as soon as it can have only one value."""
        super().__init__(duck_shape=False)
        self._on_pin, self._named, self._late = on_pin, dict[Any, Any](), set[Any]()
        self.guards = _Guards(lambda guard: on_condition(self.source_of(guard.expr)))

    def new(self, name: str, value: Any, least: int | None, is_late: bool) -> Any:
        source, kind = ConstantSource(name), DimDynamic.DYNAMIC
        if least is None:
            symbol = self.create_unspecified_symbol(value, source, kind)
        else:
            symbol = self.create_symbol(value, source, kind, do_not_specialize_zero_one=least < 2)
        self._named[symbol] = sympy.Symbol(name, integer=isinstance(value, int) or None)
        self._late.update([symbol] * is_late)
        return (self.create_symintnode if isinstance(value, int) else self.create_symfloatnode)(
            symbol, hint=value
        )

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        """A symbol is never put in terms of a late one that is known only after it."""
        order = list(self._named)
        later = order[order.index(a) + 1 :] if a in self._named else ()
        if self._late.intersection(later, tgt.free_symbols):
            return
        if tgt.is_number and a in self._named:
            self._on_pin(self._named[a].name)
        super()._set_replacement(a, tgt, msg)

    def source_of(self, expression: Any) -> str:
        return str(_Printer().doprint(expression.xreplace(self._named)))

    def conditions(self) -> list[str]:
        checks: Any = (each for some in self.deferred_runtime_asserts.values() for each in some)
        return list(dict.fromkeys(self.source_of(each.expr) for each in (*self.guards, *checks)))


def expression_of(number: Any, simplified: bool = False) -> Any:
    """One that is `simplified` makes use of the equalities that have been found so far."""
    return number.node.expr if simplified else number.node._expr


def factors_of(expression: Any) -> tuple[int, list[Any]]:
    """An integer, and the expressions that it is multiplied by."""
    number, powers = sympy.factor_list(expression)
    return int(number), [factor for factor, times in powers for _ in range(times)]
