"""A list, tuple or dict that each call replaces is guarded by what it holds, not by which object it is.

Otherwise `self.cache = [None] * layers` would make every call a new one.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

from snugfit_fx_tracing._guards.reach import Binding, Reach, View, values_of

KINDS = (list, tuple, dict)


def by_contents(reach: Reach, bindings: Iterable[Binding]) -> tuple[Reach, frozenset[int]]:
    """With the ids of the containers that are now read through `bindings`. One that is shared is not."""
    if not (bindings := list(bindings)):
        return reach, frozenset()
    containers = {id(each) for each in (*reach.dicts, *reach.sequences)}
    plain = (each for each in reach.sequences if type(each) in KINDS)
    holders = Counter(map(id, chain(*map(values_of, reach.dicts), *plain, map(Binding.get, reach.bindings))))
    found = {key: each for each in bindings if (key := id(each.get())) in containers and holders[key] == 1}
    changed = replace(
        reach,
        dicts=[each for each in reach.dicts if id(each) not in found],
        sequences=[each for each in reach.sequences if id(each) not in found],
        views=[*reach.views, *(View(_contents, each) for each in found.values())],
    )
    return changed, frozenset(found)


def _contents(binding: Binding) -> Iterable[Any]:
    kind = type(value := binding.get())
    return kind, *(value if kind in KINDS else ()), *(value.values() if kind is dict else ())
