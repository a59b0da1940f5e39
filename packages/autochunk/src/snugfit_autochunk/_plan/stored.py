"""Keeps a search's decisions between processes, under a hash of all that the search reads.

That is the graph with its sizes and prices, the budget, torch's settings, the card, and the versions of
torch, snugfit and its plugins. A plan that is read back is built again, and must have the same peak.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import fx

from snugfit.internal.cache import store
from snugfit.internal.devices import Settings, card_of
from snugfit.internal.effects import is_operator
from snugfit.internal.plugins import inventory
from snugfit_autochunk._graphs import operator_of
from snugfit_autochunk._plan.building import Built, built_from
from snugfit_autochunk._search.decisions import Decisions
from snugfit_autochunk._search.program import Program
from snugfit_autochunk._search.select import Catalogue

T = TypeVar("T", Built, Built | None)
# A search leaves marks on the nodes, which a process that loads its decisions does not have.
_HASHES = WeakKeyDictionary[Program, str]()


def remembered(catalogue: Catalogue, request: object, search: Callable[[], T]) -> T:
    """What `search` gives, or gave in an earlier process. `request` has what it reads besides the program."""
    if not store.is_on():
        return search()
    key = key_for(catalogue.program, request)
    if (entry := store.read(key)) is not None:
        with suppress(Exception):  # Whatever is wrong with an entry, the search can replace it.
            return _rebuilt(catalogue, entry)  # type: ignore[return-value]
    built = search()
    store.write(key, {"decisions": built and built.decisions, "peak_bytes": built and built.facts.peak_bytes})
    return built


def _rebuilt(catalogue: Catalogue, entry: dict[str, Any]) -> Built | None:
    if entry["decisions"] is None:
        return None
    built = built_from(catalogue, Decisions.from_lists(entry["decisions"]))
    if built.facts.peak_bytes != entry["peak_bytes"]:
        raise ValueError("The plan no longer has the peak that it was chosen for.")
    return built


def key_for(program: Program, request: object) -> str:
    if not store.is_on():  # Hashing a deep graph takes a while.
        return ""
    device = program.facts.device
    versions = [(each.name, each.version) for each in inventory().plugins if each.status == "loaded"]
    machine = Settings.now(), card_of(device) if device.type == "cuda" else None
    if program not in _HASHES:
        _HASHES[program] = _hash([*_described(program), program.takes_gradients], device)
    return _hash([request, machine, torch.__version__, versions, _source_hash(), _HASHES[program]], device)


def _hash(parts: list[object], device: torch.device) -> str:
    """Ranks differ only in the number of their card."""
    return hashlib.sha256(repr(parts).replace(repr(device), device.type).encode()).hexdigest()


def _described(program: Program) -> Iterator[object]:
    """With no name, source line or address, which change while the program stays the same."""
    facts, places = program.facts.nodes, {node: at for at, node in enumerate(program.graph.nodes)}
    kinds: dict[object, int] = {}

    def argument(value: Any) -> Any:
        return (
            f"%{places[value]}" if isinstance(value, fx.Node) else value if isinstance(value, int) else None
        )

    for node, known in facts.items():
        kind = known.call or (_name_of(node), repr(known.value)), known.cost
        if kind not in kinds:
            kinds[kind] = len(kinds)
            axes = program.axes(node) if known.call else ()
            yield kind, [(a.size, a.inputs, a.output, a.halo, a.positional, not a.reduction) for a in axes]
        reads = fx.node.map_aggregate((node.args, node.kwargs), argument)
        flags = sorted((name, value) for name, value in node.meta.items() if isinstance(value, int))
        storages = [places[each] for each in (known.storage, *known.writes)]
        yield kinds[kind], reads, storages, known.allocated_bytes, known.lazy_bits, flags
    yield [(step.is_barrier, step.has_effect) for step in program.operations]


def _name_of(node: fx.Node) -> str:
    if node.op != "call_function":
        return node.op
    return str(target) if is_operator(target := operator_of(node)) else target.__name__


@cache
def _source_hash() -> str:
    """Decisions are positions in this package's own structures, and a clone changes under one version."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
