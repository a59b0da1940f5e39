"""Finds out what a step does with `batch_idx`, which would otherwise make each step a call of a new kind.

Most steps ignore it, pass it to a method that ignores it, or ask something like `batch_idx % 100 == 0`. Such
a step is given the first index that had the same answers. Any other use gets the real index.
"""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

Question = Callable[[Any, int], Any]
"""Of the module and the index."""

_SEE_ALL_VARIABLES = {"locals", "vars", "eval", "exec", "breakpoint", "currentframe", "_getframe"}
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Constant, ast.Tuple, ast.List, ast.Attribute, ast.Name)


class _OtherUse(Exception):
    pass


class BatchIndex:
    def __init__(self, module: Any, base: Any, step: Any) -> None:
        self._module, self._firsts = module, dict[tuple[bool, ...], int]()
        function = getattr(step, "__func__", None)
        try:
            found = [] if function is base.predict_step else _Uses(module).of(function, 2)
        except _OtherUse:
            found = None
        self._questions = found

    def stand_in(self, index: int) -> int:
        if self._questions is None:
            return index
        try:
            answers = tuple(bool(each(self._module, index)) for each in self._questions)
        except Exception:  # The step may never ask it.
            return index
        return self._firsts.setdefault(answers, index)


class _Uses:
    def __init__(self, module: Any) -> None:
        self._module, self._seen = module, set[tuple[CodeType, str]]()
        self._read, self._assigned = set[str](), set[str]()

    def of(self, function: Any, parameter: int | str) -> list[Question]:
        """`parameter` is a name or a position, where `self` is 0."""
        while isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("torch."):
            function = getattr(function, "__wrapped__", None)  # As from `torch.no_grad()`.
        if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
            raise _OtherUse
        code, spec = function.__code__, inspect.getfullargspec(function)
        if isinstance(parameter, int):
            name = spec.args[parameter] if parameter < len(spec.args) else spec.varargs
        else:
            name = parameter if parameter in (*spec.args, *spec.kwonlyargs) else spec.varkw
        if name is None or any(_SEE_ALL_VARIABLES.intersection(each.co_names) for each in _nested(code)):
            raise _OtherUse
        if (code, name) in self._seen or not (lines := _lines_with(code, name)):
            return []
        self._seen.add((code, name))
        if name in (spec.varargs, spec.varkw) or not spec.args:
            raise _OtherUse
        return self._in_source(function, spec.args[0], name, lines)

    def _in_source(self, function: FunctionType, own: str, name: str, lines: set[int]) -> list[Question]:
        try:
            source, first = inspect.getsourcelines(function)
            tree = ast.parse(textwrap.dedent("".join(source)))
        except (OSError, SyntaxError):
            raise _OtherUse from None
        nodes = list(ast.walk(tree))
        uses = [each for each in nodes if isinstance(each, ast.Name) and each.id == name]
        if not lines <= {each.lineno + first - 1 for each in uses}:  # The file has changed since it was read.
            raise _OtherUse
        parents = {child: each for each in nodes for child in ast.iter_child_nodes(each)}
        attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
        self._assigned |= {each.attr for each in attributes if not isinstance(each.ctx, ast.Load)}
        found: list[Question] = []
        for use in uses:
            parent = parents[use]
            if (
                isinstance(parent, ast.keyword)
                and parent.arg
                and isinstance(call := parents[parent], ast.Call)
            ):
                found += self.of(self._callee(function, own, call), parent.arg)
            elif isinstance(parent, ast.Call) and use in parent.args:
                if any(isinstance(each, ast.Starred) for each in parent.args):
                    raise _OtherUse
                found += self.of(self._callee(function, own, parent), parent.args.index(use) + 1)
            else:
                while isinstance(parent, ast.BinOp | ast.UnaryOp):
                    parent = parents[parent]
                found.append(self._question(parent, own, name))
        if self._read & self._assigned:
            raise _OtherUse
        return found

    def _callee(self, caller: FunctionType, own: str, call: ast.Call) -> Any:
        if not isinstance(call.func, ast.Attribute) or call.func.attr in vars(self._module):
            raise _OtherUse
        classes = list(type(self._module).__mro__)
        if (owner := ast.unparse(call.func.value)) == "super()":
            definer = inspect.getclosurevars(caller).nonlocals.get("__class__")
            classes = classes[classes.index(definer) + 1 :] if definer in classes else []
        elif owner != own:
            raise _OtherUse
        return next((vars(each)[call.func.attr] for each in classes if call.func.attr in vars(each)), None)

    def _question(self, test: ast.AST, own: str, name: str) -> Question:
        """A comparison of the index with constants and the module's attributes."""
        if not isinstance(test, ast.Compare):
            raise _OtherUse
        for part in (each for each in ast.walk(test) if isinstance(each, ast.expr) and each is not test):
            if not isinstance(part, _ARITHMETIC) or (
                isinstance(part, ast.Name) and part.id not in (own, name)
            ):
                raise _OtherUse
            self._read.update([part.attr] if isinstance(part, ast.Attribute) else [])
        code = compile(ast.Expression(test), "<batch_idx>", "eval")

        def ask(module: Any, index: int) -> bool:
            if type(answer := eval(code, {own: module, name: index})) is not bool:
                raise _OtherUse
            return answer

        return ask


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _lines_with(code: CodeType, name: str) -> set[int]:
    """Those whose bytecode reads or writes the variable."""
    return {
        each.positions.lineno
        for part in _nested(code)
        for each in dis.get_instructions(part)
        if ("FAST" in each.opname or "DEREF" in each.opname) and each.positions and each.positions.lineno
        if name in (each.argval if isinstance(each.argval, tuple) else (each.argval,))
    }
