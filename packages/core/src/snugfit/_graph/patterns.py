"""Rewrites as data, and the one matcher that applies them.

An operand of a pattern is another pattern; a string, which binds whatever is there to that name; or a value
that must be equal. A name that appears twice must be the same thing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, Literal

import torch
from torch import fx

from snugfit._errors import SnugfitError
from snugfit._graph.emitter import Editor
from snugfit._graph.facts import GraphFacts
from snugfit._graph.nodes import place_of
from snugfit._operators.values import named_arguments
from snugfit._sizes.symbols import in_numbers

Bindings = dict[str, Any]
_Found = Iterator[tuple[Bindings, tuple[fx.Node, ...]]]
_COMMUTE = (torch.ops.aten.add.Tensor, torch.ops.aten.mul.Tensor)


@dataclass(frozen=True)
class Op:
    """A call of one of `ops`. Sums and products match in either order."""

    ops: Collection[Any]
    operands: Sequence[Any] = (...,)
    """For its arguments in the schema's order. The rest must be defaults, unless this ends in `...`."""
    name: str | None = None
    """Binds its node."""


@dataclass(frozen=True)
class OneOf:
    """They are tried in order."""

    patterns: Sequence[Any]


@dataclass(frozen=True)
class Steps:
    """`start`, and then up to `most` calls of `ops`, each of which reads the one before. It tries the longest
    run first, and binds the list of those calls, in order, to `name`."""

    start: Any
    ops: Collection[Any]
    name: str
    most: int = 12


@dataclass(frozen=True)
class Rewrite:
    """Where `pattern` matches, `replace(match)` gives a node with the same value, or None to leave it.

    It is asked only if nothing else reads the pattern's inner nodes, and nothing is written among them.
    """

    pattern: Op | OneOf | Steps
    replace: Callable[[Match], fx.Node | None]
    stage: Literal["forward", "inference", "last"] = "forward"
    """The first is before differentiation. The others come after every other rewrite: "inference" only where
    there are no gradients, and "last" in backward passes too."""
    with_inductor: bool = True
    """False where Inductor would fuse the matched calls with their neighbours, and so do better."""


class Match(Editor):
    """`match["name"]` is what the pattern bound. `match(op, *args)` adds an operator before `match.node`."""

    def __init__(self, node: fx.Node, bound: Bindings, matcher: Matcher) -> None:
        super().__init__(node, matcher.facts)
        self.node, self.facts, self._bound, self._matcher = node, matcher.facts, bound, matcher

    def __getitem__(self, name: str) -> Any:
        """None for a name in an alternative that was not taken."""
        return self._bound.get(name)

    def named(self, node: fx.Node | None = None) -> dict[str, Any]:
        """The arguments of the matched node, or of another, by their names in its schema."""
        node = node or self.node
        return named_arguments(node.target, node.args, node.kwargs)

    def is_steady(self, since: fx.Node) -> bool:
        """Whether nothing is written between that node and the matched one."""
        return not any(since < each < self.node for each in self._matcher.writes)

    def roughly(self, size: int) -> int:
        """For a threshold that only decides which form is faster. Comparing a size itself would limit the
        plan to the sizes on one side of it."""
        return in_numbers(size)

    def may_take(self, workspace_bytes: int) -> bool:
        """For a kernel that is faster but larger than what it replaces. Ask it last: True counts as taken."""
        fits = workspace_bytes <= self._matcher.workspace_bytes
        self._matcher.took_workspace |= fits
        return fits

    def postpone(self) -> None:
        """Further operators are added as late as they can be, before the result's first reader."""
        later = (each for each in self._matcher.writes if self.node < each)
        self._anchor = min([*self.node.users, *later], default=self.node)


class Matcher:
    """For one state of a graph: `facts` are stale once it has changed anything."""

    def __init__(self, graph: fx.Graph, facts: GraphFacts, workspace_bytes: int = 0) -> None:
        self._graph, self.facts = graph, facts
        self.workspace_bytes, self.took_workspace = workspace_bytes, False
        self.writes = [node for node, known in facts.nodes.items() if known.writes]

    def apply(self, rewrites: Iterable[Rewrite]) -> bool:
        """From the end of the graph, so that the largest match wins. It says whether it changed anything."""
        changed = False
        for rewrite in rewrites:
            ends = _last_ops(rewrite.pattern)
            for node in [node for node in reversed(self._graph.nodes) if node.target in ends]:
                changed |= bool(node.users) and self._rewrite(node, rewrite)
        return changed

    def _rewrite(self, node: fx.Node, rewrite: Rewrite) -> bool:
        for bound, calls in _matches(rewrite.pattern, node, {}):
            match, inner = Match(node, bound, self), set(calls) - {node}
            if not calls or any(user not in calls for each in inner for user in each.users):
                continue
            if match.is_steady(min(calls)) and (new := rewrite.replace(match)) is not None:
                _check(node, new, match)
                node.replace_all_uses_with(new)
                for each in sorted({node, *inner}, reverse=True):
                    if not each.users:
                        self._graph.erase_node(each)
                return True
        return False


def _check(old: fx.Node, new: fx.Node, match: Match) -> None:
    before, after = ((value.shape, value.dtype, value.device) for value in map(match.value, (old, new)))
    if before != after:
        raise SnugfitError(f"A plugin's rewrite of {old.target} {place_of(old)} gives {after}, not {before}.")


def _last_ops(pattern: Any) -> set[Any]:
    if isinstance(pattern, OneOf):
        return set().union(*map(_last_ops, pattern.patterns))
    if isinstance(pattern, Steps):
        return {*pattern.ops, *_last_ops(pattern.start)}
    return set(pattern.ops) if isinstance(pattern, Op) else set()


def _matches(pattern: Any, value: Any, bound: Bindings) -> _Found:
    """Each way in which `value` matches: the bindings, and the calls that the pattern covers."""
    if isinstance(pattern, OneOf):
        for each in pattern.patterns:
            yield from _matches(each, value, bound)
    elif isinstance(pattern, Steps):
        yield from _steps(pattern, value, bound, ())
    elif isinstance(pattern, Op):
        yield from _call(pattern, value, bound) if _calls(value, pattern.ops) else ()
    elif bound.get(pattern, value) == value if isinstance(pattern, str) else pattern == value:
        yield ({**bound, pattern: value} if isinstance(pattern, str) else bound), ()


def _calls(value: Any, ops: Collection[Any]) -> bool:
    return isinstance(value, fx.Node) and value.target in ops


def _call(pattern: Op, node: Any, bound: Bindings) -> _Found:
    wanted = [each for each in pattern.operands if each is not ...]
    given = list(named_arguments(node.target, node.args, node.kwargs).values())
    rest = zip(node.target._schema.arguments[len(wanted) :], given[len(wanted) :], strict=True)
    if len(wanted) == len(pattern.operands) and any(each.default_value != value for each, value in rest):
        return
    bound = {**bound, pattern.name: node} if pattern.name else bound
    commutes = node.target in _COMMUTE and len(wanted) == 2 == len(pattern.operands)
    for values in permutations(given[:2]) if commutes else [given]:
        yield from _all(list(zip(wanted, values, strict=False)), bound, (node,))


def _all(pairs: Sequence[tuple[Any, Any]], bound: Bindings, calls: tuple[fx.Node, ...]) -> _Found:
    if not pairs:
        yield bound, calls
    for more, inner in _matches(*pairs[0], bound) if pairs else ():
        yield from _all(pairs[1:], more, calls + inner)


def _steps(pattern: Steps, value: Any, bound: Bindings, later: tuple[fx.Node, ...]) -> _Found:
    if len(later) < pattern.most and _calls(value, pattern.ops) and (not later or len(value.users) == 1):
        for source in value.all_input_nodes:
            yield from _steps(pattern, source, bound, (value, *later))
    yield from _all([(pattern.start, value)], {**bound, pattern.name: list(later)}, later)
