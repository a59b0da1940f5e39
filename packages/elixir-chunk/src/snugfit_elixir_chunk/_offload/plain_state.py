"""Gives `state_dict()` the tensors that the plain model would, on the CPU."""

import weakref
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from snugfit.internal.devices import CPU
from snugfit_elixir_chunk import _torch_private as private
from snugfit_elixir_chunk._layout import Place
from snugfit_elixir_chunk._offload.holdings import inner_names, is_wrapper
from snugfit_elixir_chunk._runtime.handles import Handle
from snugfit_elixir_chunk._runtime.tensors import OffloadedTensor, is_whole


def give_plain_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook. Tied weights share one copy, as libraries that save them expect."""
    own = list(takewhile(lambda key: key.startswith(prefix), reversed(state)))
    for key in reversed(own):
        if isinstance(state[key], torch.Tensor) and not isinstance(state[key], nn.Parameter):
            state[key] = _plain(state[key], state)


def _copy(handle: Handle, state: dict[str, Any]) -> torch.Tensor:
    """The copy that `state` has already, under the name of a tied weight, or a new one."""
    weight = handle.weight
    copy = None if weight.latest_copy is None else weight.latest_copy()
    if copy is None or not any(each is copy for each in state.values()):
        weight.latest_copy = weakref.ref(copy := _new_copy(handle, state))
    return copy


def _new_copy(handle: Handle, state: dict[str, Any]) -> torch.Tensor:
    """Of a weight on the disk it is one more mapping: saving an adapter must not read in the whole model."""
    weight = handle.weight
    is_mapped = weight.bundle.places.values is Place.DISK and handle.engine.ranks.size == 1
    if is_mapped and len(weight.mapped) == 1:
        flat = weight.mapped[0].copy_for(state, weight.given_dtype)
        if flat is not None:
            return flat.view(weight.spec.shape)
    return handle.on_cpu(weight.given_dtype)


def _plain(entry: torch.Tensor, state: dict[str, Any]) -> torch.Tensor:
    if isinstance(entry, OffloadedTensor):
        return _copy(entry._handle, state) if is_whole(entry) else entry.to(CPU, copy=True)
    if not is_wrapper(entry):
        return entry
    inner = {name: _plain(getattr(entry, name), state) for name in inner_names(entry)}
    if all(each is getattr(entry, name) for name, each in inner.items()):
        return entry
    copy = private.shell_of(entry, CPU)
    vars(copy).update(vars(entry) | inner)
    return copy
