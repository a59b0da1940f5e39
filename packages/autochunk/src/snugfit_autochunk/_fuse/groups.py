"""Some of a program's operations as a recipe, with the nodes that it reads and makes."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from snugfit.internal.layouts import memory_order
from snugfit.internal.operators import freeze, instances, substitute
from snugfit.internal.sizes import Size, Values, in_numbers, with_values
from snugfit.plugin import GraphFacts, TensorMetadata
from snugfit_autochunk._fuse.memory import GIVEN, StorageOrigins
from snugfit_autochunk._generate.design import Design
from snugfit_autochunk._generate.indices import NotFusibleError
from snugfit_autochunk._generate.recipe import InputPlace, Inputs, KernelRecipe, Output, RecipeStep, Reference
from snugfit_autochunk._generate.rules import RULES
from snugfit_autochunk._search.program import Operation, Program


class Example(NamedTuple):
    """A graph at some sizes: by default, those that it is planned for."""

    facts: GraphFacts
    values: Values | None = None


@dataclass(frozen=True, eq=False)
class KernelGroup:
    members: Sequence[Operation]
    recipe: KernelRecipe
    sources: list[Any]
    """For each input: a node, or a symbol."""
    results: Sequence[fx.Node]
    """For each output."""

    def inputs(self, example: Example) -> Inputs:
        known = example.facts.nodes
        with nullcontext() if example.values is None else with_values(example.values):
            return tuple(known[x].value if isinstance(x, fx.Node) else in_numbers(x) for x in self.sources)


class Designs:
    """Repeated layers ask for the same."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Design | None] = {}

    def of(self, group: KernelGroup, example: Example) -> Design | None:
        key = group.recipe.key, freeze(inputs := group.inputs(example))
        if key not in self._made:
            try:
                self._made[key] = Design.of(group.recipe, inputs)
            except NotFusibleError:
                self._made[key] = None
        return self._made[key]


def can_join(program: Program, places: StorageOrigins, step: Operation) -> bool:
    """Only one operator's offloaded weights are sure to fit on the device together."""
    if step.node.target not in RULES or (step.is_barrier and not step.facts.writes):
        return False
    nodes = [*(operand.node for operand in step.operands), *step.results]
    if any(
        program.value(x).device != program.facts.device or any(program.facts.nodes[x].lazy_bits)
        for x in nodes
    ):
        return False
    is_given = any(places.origin(storage).storage == GIVEN for storage in step.facts.writes)
    return not is_given and not any(places.origin(operand.node).is_fetched for operand in step.operands)


def group_of(
    program: Program,
    places: StorageOrigins,
    members: Sequence[Operation],
    is_read_later: Callable[[fx.Node], bool],
    overwritten: dict[fx.Node, fx.Node],
) -> KernelGroup:
    """`overwritten` has the tensor that a result is to be written over. Raises `NotFusibleError`."""
    calls, sources = _Collector(program, places, members).run(list(overwritten.values()))
    positions = {_key(each): at for at, each in enumerate([*sources, *calls])}

    def reference(each: Any) -> Reference:
        if _key(each) in positions:
            return Reference(positions[_key(each)])
        return Reference(positions[each.args[0]], each.args[1])

    def step(node: fx.Node) -> RecipeStep:
        value = program.value(node)
        values = [value] if isinstance(value, TensorMetadata) else value
        args, kwargs = substitute((node.args, dict(node.kwargs)), (fx.Node, Size), reference)
        return RecipeStep(node.target, args, kwargs, tuple(each and each.dtype for each in values))

    made = [x for each in members for x in each.results if program.facts.nodes[x].storage is x]
    results = list(filter(is_read_later, made))
    outputs = [
        Output(reference(x), tuple(memory_order(program.value(x))), positions.get(overwritten.get(x)))
        for x in results
    ]
    recipe = KernelRecipe(tuple(_numbered(program, places, sources)), tuple(map(step, calls)), tuple(outputs))
    return KernelGroup(members, recipe, sources, results)


def _key(source: Any) -> Hashable:
    """Comparing symbols would limit the plan to the sizes at which the answer is the same."""
    return source if isinstance(source, fx.Node) else repr(source)


def _numbered(program: Program, places: StorageOrigins, sources: Sequence[Any]) -> list[InputPlace | None]:
    is_tensor = [isinstance(x, fx.Node) and isinstance(program.value(x), TensorMetadata) for x in sources]
    origins = [places.origin(each) if flag else None for each, flag in zip(sources, is_tensor, strict=True)]
    storages, starts = ([each and each[at] for each in origins] for at in (0, 1))
    return [each and InputPlace(storages.index(each.storage), starts.index(each.start)) for each in origins]


class _Collector:
    """A view is part of the kernel if its tensor is, or if it does not move with a loop."""

    def __init__(self, program: Program, places: StorageOrigins, members: Sequence[Operation]) -> None:
        self._program, self._places, self._members = program, places, members
        self._made = {node for step in members for node in step.results}
        self._calls: dict[fx.Node, None] = {}
        self._sources: dict[Hashable, Any] = {}

    def run(self, overwritten: Sequence[fx.Node]) -> tuple[list[fx.Node], list[Any]]:
        targets = [step.operands[0].node for step in self._members if step.facts.writes]
        self._sources = {node: node for node in (*targets, *overwritten)}
        written = set[Hashable]()
        for step in self._members:
            read = {self._places.origin(operand.node).storage for operand in step.operands}
            if read & written or self._made.intersection(step.facts.writes):
                raise NotFusibleError
            written.update(self._places.origin(storage).storage for storage in step.facts.writes)
            self._add(step.node)
        return list(self._calls), list(self._sources.values())

    def _add(self, call: fx.Node) -> None:
        for each in instances((call.args, call.kwargs), (fx.Node, Size)):
            if _key(each) in self._sources or (
                isinstance(each, fx.Node) and (each in self._calls or each in self._made)
            ):
                continue
            if not isinstance(each, fx.Node) or not self._is_inside(each):
                self._sources[_key(each)] = each
            elif each.target in RULES and self._program.is_derived(each):
                self._add(each)
            else:
                raise NotFusibleError
        self._calls[call] = None

    def _is_inside(self, node: fx.Node) -> bool:
        return self._program.facts.nodes[node].storage in self._made or self._places.base(node) is not node
