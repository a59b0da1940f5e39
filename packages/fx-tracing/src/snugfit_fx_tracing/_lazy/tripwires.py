"""Catches the changes to recorded tensors that would leave no trace on a version counter.

    tensor.data.zero_()            `.data` has a counter of its own
    tensor.data = other            two counters now share a storage
    nn.init.orthogonal_(tensor)    some initialisers return at once for a meta tensor
    module.weight = other          the tensor, and with it the recipe, is gone

A plain tensor offers no hook for these, so the patches are on torch itself. They are in place only while a
recorded storage is alive, and change nothing for any other tensor.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules import module as modules

from snugfit.internal.calls import Sealed
from snugfit_fx_tracing._lazy import _torch_private as private

ENTRY = "_snugfit_entry"
"""The attribute of a storage that holds its entry in the ledger."""

MARK = "_snugfit_lazy"
"""The attribute of a module that has had a recorded tensor: its parameters, as they were last assigned.

It tells a lazily built model that has lost its recipes, say to `deepcopy`, from one that never had any.
"""


class _Mark(Sealed, dict[str, torch.Tensor]):
    """It may hold a parameter that the module has since let go of, which is no part of a call."""


RecordCall = Callable[[Callable[..., Any], dict[str, Any]], None]
_LOCK, _PATCHES = threading.RLock(), ExitStack()
_holders = 0


def hold(truncated_normal: RecordCall) -> None:
    global _holders
    with _LOCK:
        _holders += 1
        if _holders == 1:
            _install(truncated_normal)


def release() -> None:
    global _holders
    with _LOCK:
        _holders -= 1
        if not _holders:
            _PATCHES.close()


def mark(module: torch.nn.Module) -> None:
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    now = {name: tensor for name, tensor in named if _entry(tensor)}
    vars(module)[MARK] = _Mark(vars(module).get(MARK, {}) | now)


def drop_former_parameters(module: torch.nn.Module) -> None:
    """Such as the `weight` that `weight_norm` replaced. Its record would keep the patches in place."""
    if MARK in vars(module):
        own = private.own_tensors(module)
        vars(module)[MARK] = _Mark({name: each for name, each in vars(module)[MARK].items() if name in own})


def _entry(tensor: torch.Tensor) -> Any:
    return getattr(private.meta_storage(tensor), ENTRY, None)


def _is_watched(tensor: torch.Tensor) -> bool:
    return private.is_meta(tensor) and (private.local_shard(tensor) is not None or bool(_entry(tensor)))


class _Data:
    def __get__(self, tensor: torch.Tensor | None, cls: type | None = None) -> Any:
        if tensor is None:  # Tables of overrides are keyed by torch's own descriptor.
            return private.GET_DATA.__self__
        if _is_watched(tensor) and not torch.nn.parameter.is_lazy(tensor):
            return tensor.detach()
        return private.GET_DATA(tensor)

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        private.SET_DATA(tensor, value)
        if value is not tensor and (entry := _entry(tensor)):
            entry.probes += [private.version_probe(each) for each in (tensor, value) if _entry(each)]


class _IsMeta:
    def __get__(self, tensor: torch.Tensor | None, cls: type | None = None) -> Any:
        if tensor is None:
            return private.GET_IS_META.__self__
        answer = private.GET_IS_META(tensor)
        if answer and sys._getframe(1).f_globals is vars(torch.nn.init) and _is_watched(tensor):
            torch.autograd.graph.increment_version(tensor)
        return answer


def _is_cut_from(tensor: torch.Tensor, whole: torch.Tensor | None) -> bool:
    """A DTensor whose shard lies in the storage of `whole`, which must then stay in the mark."""
    local = private.local_shard(tensor)
    return (
        local is not None and whole is not None and private.meta_storage(local) is private.meta_storage(whole)
    )


def _on_parameter(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and _is_cut_from(tensor, vars(module).get(MARK, {}).get(name)):
        return
    if tensor is not None and (MARK in vars(module) or _entry(tensor)):
        # A new dict, because a shallow copy of the module shares the old one.
        others = {key: each for key, each in vars(module).get(MARK, {}).items() if key != name}
        vars(module)[MARK] = _Mark(others | ({name: tensor} if _entry(tensor) else {}))


def _on_buffer(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    if tensor is not None and _entry(tensor):
        vars(module).setdefault(MARK, _Mark())


def _install(record: RecordCall) -> None:
    private.import_dynamo()
    original = getattr(torch.nn.init, private.TRUNCATED_NORMAL)

    def truncated_normal(
        tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> Any:
        if not _entry(tensor):
            return original(tensor, mean, std, a, b, generator=generator)
        record(original, {"tensor": tensor, "mean": mean, "std": std, "a": a, "b": b, "generator": generator})
        return tensor

    setattr(torch.nn.init, private.TRUNCATED_NORMAL, truncated_normal)
    _PATCHES.callback(setattr, torch.nn.init, private.TRUNCATED_NORMAL, original)
    for name, descriptor in (("data", _Data()), ("is_meta", _IsMeta())):
        setattr(torch.Tensor, name, descriptor)  # Torch's own are on the base class.
        _PATCHES.callback(delattr, torch.Tensor, name)
    _PATCHES.enter_context(modules.register_module_parameter_registration_hook(_on_parameter))
    _PATCHES.enter_context(modules.register_module_buffer_registration_hook(_on_buffer))
