"""Asks autograd, on the meta device, what it does with one call."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import torch

from snugfit._graph.infer import meta_arguments
from snugfit._operators.values import OpCall, instances
from snugfit._torch_private import storage_id

T = TypeVar("T")


@dataclass(frozen=True)
class Saved:
    """What autograd keeps of one call."""

    inputs: frozenset[int] = frozenset()
    output: bool = False
    other_bytes: int = 0


@lru_cache(maxsize=1 << 12)
def saved_by_autograd(call: OpCall, wanted: tuple[bool, ...]) -> Saved | None:
    """`wanted` says which inputs require a gradient. None if it is not known."""

    def run() -> Saved:
        arguments, kept = meta_arguments(call), list[torch.Tensor]()
        pairs = zip(instances(arguments, torch.Tensor), wanted, strict=True)
        inputs = [storage_id(tensor.requires_grad_(want)) for tensor, want in pairs]
        with torch.autograd.graph.saved_tensors_hooks(kept.append, torch.empty):
            outputs = set(map(storage_id, instances(call.op(*arguments[0], **arguments[1]), torch.Tensor)))
        sizes = {storage_id(each): each.untyped_storage().nbytes() for each in kept}
        places = frozenset(at for at, each in enumerate(inputs) if each in sizes)
        others = sum(sizes[each] for each in sizes.keys() - outputs - set(inputs))
        return Saved(places, not outputs.isdisjoint(sizes), others)

    return apart(run)


def apart(function: Callable[[], T]) -> T | None:
    """A new thread has none of the caller's modes, hooks or running backward pass. None if it raises."""
    quiet = torch.autograd.set_detect_anomaly(False) if torch.is_anomaly_enabled() else nullcontext()
    with quiet, ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(copy_context().run, function)
        return None if outcome.exception() else outcome.result()
