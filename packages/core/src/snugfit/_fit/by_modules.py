"""Runs a call's own Python as it is, and each module that it calls within what is left of the budget."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from snugfit._call import objects
from snugfit._call.call import Call
from snugfit._call.patches import MODULE_CALLS
from snugfit._fit.choice import Share
from snugfit._fit.outputs import Selecting
from snugfit._graph.devices import in_blocks
from snugfit._torch_private import has_storage


def run_by_modules(
    call: Call, share: Share, fit: Callable[[Call, Share], Any], is_bypassed: Callable[[], bool]
) -> Any:
    """Tensors that pass into or out of a module count as held while they live. Others are not seen."""
    function = call.function.__wrapped__ if isinstance(call.function, Selecting) else call.function
    owner, outermost = getattr(function, "__self__", function), [function]
    share.is_part, before = True, share.held_bytes - sum(share.returned.values())
    old = weakref.WeakSet(_storages(call.tensors))
    if isinstance(owner, torch.nn.Module):
        old.update(_storages([*owner.parameters(), *owner.buffers()]))

    def hold(tensors: Iterable[torch.Tensor]) -> None:
        new = (each for each in _storages(tensors) if each not in old)
        share.returned.update((each, in_blocks(each.device, each.nbytes())) for each in new)

    def enter(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_bypassed() or (outermost and module is outermost.pop()):
            return original(module, *args, **kwargs)
        inner = Call(module, args, kwargs)
        if not isinstance(owner, torch.nn.Module):
            # A plain function may pass on tensors that were there before it was called.
            old.update(each for each in _storages(inner.tensors) if each not in share.returned)
        hold(inner.tensors)
        share.held_bytes = before + sum(share.returned.values())
        with MODULE_CALLS.handled_by(None):
            result = fit(inner, share)
        # What a module leaves in its arguments, such as a cache, stays alive as its result does.
        hold(tensors_in([result, *inner._containers]))
        return result

    with MODULE_CALLS.handled_by(enter):
        return call.run()


def tensors_in(values: list[Any]) -> Iterator[torch.Tensor]:
    seen = set()
    while values:
        kind = type(value := values.pop())
        if issubclass(kind, torch.Tensor):
            yield value
        elif objects.base_of(kind) and id(value) not in seen and not issubclass(kind, torch.nn.Module):
            seen.add(id(value))
            values += objects.read(value).values


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors if has_storage(tensor)]
