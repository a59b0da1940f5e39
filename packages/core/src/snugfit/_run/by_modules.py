"""Runs a call's own Python as it is, and each module that it calls within what is left of the budget."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from snugfit._call.call import Call
from snugfit._hardware.devices import hardware
from snugfit._hardware.host_buffers import is_left_on_host
from snugfit._plan.ledger import Ledger
from snugfit._python import objects
from snugfit._python.patches import MODULE_CALLS
from snugfit._run.outputs import Selecting
from snugfit._torch_private import has_storage


def run_by_modules(
    call: Call, ledger: Ledger, fit: Callable[[Call, Ledger], Any], is_bypassed: Callable[[], bool]
) -> Any:
    """Tensors that pass into or out of a module count as held while they live. Others are not seen."""
    function = call.function.__wrapped__ if isinstance(call.function, Selecting) else call.function
    owner, outermost = getattr(function, "__self__", function), [function]
    ledger.is_part, before = True, ledger.held_bytes - sum(ledger.returned.values())
    old = weakref.WeakSet(_storages(call.tensors))
    if isinstance(owner, torch.nn.Module):
        old.update(_storages([*owner.parameters(), *owner.buffers()]))

    def hold(tensors: Iterable[torch.Tensor]) -> None:
        new = (each for each in _storages(tensors) if each not in old)
        ledger.returned.update((each, hardware(each.device).in_blocks(each.nbytes())) for each in new)

    def enter(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_bypassed() or (outermost and module is outermost.pop()):
            return original(module, *args, **kwargs)
        inner = Call(module, args, kwargs)
        if not isinstance(owner, torch.nn.Module):
            # A plain function may pass on tensors that were there before it was called.
            old.update(each for each in _storages(inner.tensors) if each not in ledger.returned)
        hold(inner.tensors)
        ledger.held_bytes = before + sum(ledger.returned.values())
        with MODULE_CALLS.handled_by(None):
            result = fit(inner, ledger)
        # What a module leaves in its arguments, such as a cache, stays alive as its result does.
        hold(tensors_in([result, *inner._containers]))
        return result

    with MODULE_CALLS.handled_by(enter):
        return call.run()


def tensors_in(values: list[Any]) -> Iterator[torch.Tensor]:
    def parts(value: Any) -> Iterable[Any]:
        is_open = objects.base_of(type(value)) and not issubclass(type(value), torch.Tensor | torch.nn.Module)
        return objects.read(value).values if is_open else ()

    return (each for each in objects.reachable(values, parts) if issubclass(type(each), torch.Tensor))


def _storages(tensors: Iterable[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [
        tensor.untyped_storage() for tensor in tensors if has_storage(tensor) and not is_left_on_host(tensor)
    ]
