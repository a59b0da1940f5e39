"""Python for a fitted graph, with its loops written out, for people as well as for the interpreter."""

import math
import operator
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.graph import CodeGen, PythonCode

from snugfit.internal.backends import ATTENTION, attention_in_range
from snugfit.internal.effects import is_operator
from snugfit.internal.graphs import NodeInfo, give_gradient, give_results
from snugfit.internal.operators import instances
from snugfit.internal.sizes import LEARNING, Size, current_values, sizes_in
from snugfit_autochunk._emit.loop import Loop
from snugfit_autochunk._graphs import PlanInfo

aten = torch.ops.aten

_INDENT, _WIDTH = "    ", 110
_INFIX = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//"}
_METHODS = {
    aten.reshape.default: "reshape",
    aten.permute.default: "permute",
    aten.expand.default: "expand",
    aten.select.int: "select",
    aten.unflatten.int: "unflatten",
    aten.flatten.using_ints: "flatten",
}
_YIELDS = (give_results, give_gradient)
_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.layout, torch.memory_format)
_RESERVED = {"self", "aten", "torch", "weights", "inf", "nan", "range", "min", "max", "dict"}


class AutoChunkCodeGen(CodeGen):
    """Set on a graph with `graph.set_codegen`. Loop nodes become `for` statements, and a tensor is deleted
    after its last use. Placeholders with `meta["state"]` are the model's own, and arrive as `*weights`.
    A training step becomes a generator, which yields its results and then each gradient."""

    def __init__(self, symbols: Sequence[str] = ()) -> None:
        super().__init__()
        self._symbols = symbols

    def _gen_python_code(self, nodes: Any, root_module: str, namespace: Any, **options: Any) -> PythonCode:
        source = _Source(self._symbols)
        return PythonCode("\n".join(source.function(list(nodes))) + "\n", source.globals, None)


class _Source:
    def __init__(self, symbols: Sequence[str]) -> None:
        self.globals: dict[str, Any] = {"torch": torch, "aten": aten, "inf": math.inf, "nan": math.nan}
        self.globals |= {"math": math, "sizes": current_values} if symbols else {}
        self._symbols, self._taken = symbols, {*_RESERVED, *self.globals, *symbols}

    def function(self, nodes: list[fx.Node]) -> Iterator[str]:
        inputs = [node for node in nodes if node.op == "placeholder"]
        names = {node: self._fresh(node.name) for node in inputs}
        first = next((at for at, node in enumerate(inputs) if NodeInfo(node).state), len(inputs))
        own, weights = ([names[node] for node in part] for part in (inputs[:first], inputs[first:]))
        yield f"def forward({', '.join(['self', *own, *['*weights'] * bool(weights)])}):"
        if weights:
            lines = textwrap.wrap(", ".join(weights) + ",", _WIDTH - 2 * len(_INDENT), break_long_words=False)
            yield from _indented(["(", *_indented(lines), ") = weights"])
        yield from _indented(map(self._reading, self._symbols))
        yield from _indented(self._block(nodes, names))

    def _reading(self, name: Any) -> str:
        return f"{name} = sizes()[{name!r}]"

    def _fresh(self, name: str) -> str:
        candidate, count = name, 1
        while candidate in self._taken:
            count += 1
            candidate = f"{name}_{count}"
        self._taken.add(candidate)
        return candidate

    def _block(self, nodes: list[fx.Node], names: dict[fx.Node, str]) -> Iterator[str]:
        """`names` starts with the placeholders, and gains an expression or a variable for each other node."""
        statements = [node for node in nodes if node.op != "placeholder" and not _is_inlined(node)]
        last_use = {each: node for node in statements for each in (node, *_variables(node))}
        dying: dict[fx.Node, list[fx.Node]] = {}
        for variable, user in last_use.items():
            if variable.op != "placeholder" and not _is_integer(variable):
                dying.setdefault(user, []).append(variable)
        for node in (node for node in nodes if node.op != "placeholder"):
            if node.op == "output":
                yield f"return {self._text(node.args[0], names)}"
            elif isinstance(node.target, Loop):
                yield from self._loop(node, node.target, names)
            elif _is_inlined(node):
                names[node] = self._expression(node, names)
            elif node.users:
                expression = self._expression(node, names)
                names[node] = self._fresh(node.name)
                yield f"{names[node]} = {expression}"
            else:
                yield self._expression(node, names)
            if node.target in LEARNING and node.args[-1] in self._symbols:
                yield self._reading(node.args[-1])
            dead = [names[each] for each in dying.get(node, ()) if each.users]
            if dead and node.op != "output":
                yield f"del {', '.join(dead)}"

    def _loop(self, node: fx.Node, loop: Loop, names: Mapping[fx.Node, str]) -> Iterator[str]:
        taken = set(self._taken)
        start, *inputs = loop.body.find_nodes(op="placeholder")
        inner = {start: self._fresh("start")}
        inner.update(zip(inputs, (self._text(each, names) for each in node.args), strict=True))
        count = "" if sizes_in((loop.extent, loop.chunk)) else f": {len(loop.starts)} pieces"
        yield f"# {loop.title}{count}".replace("\n", " ").replace("\r", " ")
        yield f"for {inner[start]} in range(0, {loop.extent}, {loop.chunk}):"
        yield from _indented(self._block([each for each in loop.body.nodes if each.op != "output"], inner))
        self._taken = taken

    def _expression(self, node: fx.Node, names: Mapping[fx.Node, str]) -> str:
        target: Any = node.target
        args = [self._text(each, names) for each in node.args]
        if target in _INFIX:
            grouped = (
                f"({text})" if _binds_looser(each, target, at) else text
                for at, (each, text) in enumerate(zip(node.args, args, strict=True))
            )
            return f" {_INFIX[target]} ".join(grouped)
        if target is operator.index:
            return args[0] if args[0].isidentifier() else f"({args[0]})"
        if target in _YIELDS:
            return f"yield {', '.join(args)}{',' * (len(args) == 1)}" if args else "yield ()"
        if target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if target is aten.slice.Tensor and len(args) == 4 and args[1].isdigit():
            bounds = ("" if text in ("None", str(2**63 - 1)) else text for text in args[2:])
            return f"{args[0]}[{':, ' * int(args[1])}{':'.join(bounds)}]"
        args += [f"{name}={self._text(value, names)}" for name, value in node.kwargs.items()]
        if target in _METHODS or target is aten.copy_.default:
            return f"{args[0]}.{_METHODS.get(target, 'copy_')}({', '.join(args[1:])})"
        return f"{self._callee(target)}({', '.join(args)})"

    def _callee(self, target: Any) -> str:
        if target is ATTENTION and self._symbols:
            target = attention_in_range
        if is_operator(target):
            return str(target) if target.namespace == "aten" else f"torch.ops.{target}"
        name: str = target.__name__
        return name if target in (min, max, dict) else self._global(target, name)

    def _global(self, value: Any, name: str) -> str:
        found = next((key for key, each in self.globals.items() if each is value), None)
        if found is None:
            # Variables are named by fx, which never ends a name in two underscores.
            found = f"{name}_{len(self.globals)}__"
            self.globals[found] = value
        return found

    def _text(self, value: Any, names: Mapping[fx.Node, str]) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            items = ", ".join(self._text(each, names) for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, torch.device):
            return f"torch.{value!r}"
        if type(value) in _LITERALS or type(value) is Size:
            return repr(value)
        return self._callee(value) if hasattr(value, "__name__") else self._global(value, "constant")


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (_INDENT + line for line in lines)


def _is_integer(node: fx.Node) -> bool:
    return node.target in _INFIX or node.target in (min, max, operator.index)


def _is_inlined(node: fx.Node) -> bool:
    """Arithmetic is written where it is used. So is a view whose one reader follows it, and is no loop.

    A `reshape` may copy, so it must not move past an operator, which may write into its source.
    """
    if _is_integer(node):
        return not PlanInfo(node).is_named
    if len(node.users) != 1 or not _is_view(node) or node.target is aten.flatten.using_ints:
        return False
    (user,) = node.users
    following = node.next
    while following is not user and (_is_view(following) or _is_integer(following)):
        following = following.next
    once = list(instances((user.args, user.kwargs), fx.Node)).count(node) == 1
    return following is user and once and not isinstance(user.target, Loop)


def _is_view(node: fx.Node) -> bool:
    return node.target in _METHODS or node.target is aten.slice.Tensor


def _variables(node: fx.Node) -> Iterator[fx.Node]:
    for each in node.all_input_nodes:
        yield from _variables(each) if _is_inlined(each) else (each,)


def _binds_looser(operand: Any, parent: Any, position: int) -> bool:
    if type(operand) is Size:
        return not repr(operand).isidentifier()
    if not isinstance(operand, fx.Node) or operand.target not in _INFIX:
        return False
    return parent not in (operator.add, operator.sub) or (
        position == 1 and operand.target is not operator.mul
    )
