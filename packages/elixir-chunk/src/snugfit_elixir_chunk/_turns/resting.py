"""Between its turns a model rests on the host, where it is the plain model on the CPU.

So anything may be done to it there: adding adapters, merging them, casting, saving. Its weights are views of
the pinned memory that they are fetched from, so a write in place costs nothing more. Any other change is
noticed when its next turn begins.
"""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import has_storage
from snugfit.internal.devices import CPU, host_zeros, streams_of
from snugfit_elixir_chunk import _torch_private as private
from snugfit_elixir_chunk._layout import Place
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.model import OffloadRuntime
from snugfit_elixir_chunk._offload.resident import move
from snugfit_elixir_chunk._runtime.tensors import OffloadedTensor

_ALIGNMENT = 64
_ON_HOST = weakref.WeakSet[torch.UntypedStorage]()
"""Where the CPU is the device, only this tells the two sides apart."""


def is_on(device: torch.device, tensor: torch.Tensor) -> bool:
    return tensor.device == device and not (has_storage(tensor) and tensor.untyped_storage() in _ON_HOST)


class _Home(NamedTuple):
    on_host: torch.Tensor
    on_device: weakref.ref[torch.UntypedStorage]


class PlainWeights:
    """Moves a model's plain tensors. Pinning is slow, so each weight returns to the memory that it left."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._homes = model, device, dict[int, _Home]()

    def to_device(self) -> None:
        if self._is_quantised():
            move(self._model, None, self._device)
            return
        for weight in (each for each in self._model.parameters() if not is_on(self._device, each)):
            is_home, old = weight.untyped_storage() in _ON_HOST, weight.detach()
            _become(weight, new := old.to(self._device, non_blocking=is_home, copy=True))
            if is_home:
                self._homes[id(weight)] = _Home(old, weakref.ref(new.untyped_storage()))
        bring(list(self._model.buffers()), self._device)

    def to_host(self, pins: bool) -> None:
        """Pinning is of no use to weights that will be copied into chunks."""
        if self._is_quantised():
            move(self._model, None, CPU)
            return
        weights = [each for each in self._model.parameters() if is_on(self._device, each)]
        homes = {id(each): home for each in weights if (home := self._home_of(each)) is not None}
        new = [each for each in weights if id(each) not in homes]
        homes |= dict(zip(map(id, new), _host_like(new, self._device if pins else CPU), strict=True))
        for weight in weights:
            homes[id(weight)].copy_(weight, non_blocking=True)
        streams_of(self._device).current_stream(self._device).synchronize()
        for weight in weights:
            _become(weight, homes[id(weight)])
        self._homes.clear()
        send(list(self._model.buffers()), self._device)

    def _home_of(self, weight: torch.Tensor) -> torch.Tensor | None:
        """A weight whose `.data` was replaced gets another, as someone may have kept its old values."""
        home = self._homes.get(id(weight))
        is_same = home and home.on_device() is weight.untyped_storage() and _form(home[0]) == _form(weight)
        return home.on_host if home and is_same else None

    def _is_quantised(self) -> bool:
        """Its library then knows how to move it."""
        if any(isinstance(each, OffloadedTensor) for each in self._model.parameters()):
            raise SnugfitError(
                f"The {type(self._model).__name__} is offloaded by another call of snugfit.fit. If it takes "
                'turns there, call its .to("cpu") first.'
            )
        return not all(map(has_storage, self._model.parameters()))


class LentWeights:
    """Making one gives an offloaded model plain weights, which are views of its chunks on the host."""

    def __init__(self, runtime: OffloadRuntime) -> None:
        self._runtime, self._layout, self._changes = runtime, runtime.engine.layout, ExitStack()
        engine, held = runtime.engine, runtime.held
        places = tuple(replace(each, values=Place.HOST) for each in self._layout.places)
        engine.rearrange(replace(self._layout, places=places, blocks=0))
        for bundle in engine.bundles:
            bundle.kept_shard, bundle.is_kept_current = bundle.values.shard, True
        for name, weight in engine.weights.items():
            flat = _apart(weight.bundle.values.shard[weight.offset : weight.offset + weight.numel])
            if name in held.parameters:
                self._lend(held.parameters[name], flat.view(weight.spec.shape))
            for spot in held.spots.get(name, ()):
                if (stand_in := spot.get()) is not held.parameters.get(name):
                    self._changes.callback(spot.set, stand_in)
                    spot.set(flat.as_strided(stand_in.shape, stand_in.stride()))
        for wrapper in held.wrappers:
            private.exchange(wrapper, shell := private.shell_of(wrapper, CPU))
            self._changes.callback(private.exchange, wrapper, shell)
        send(self._staying(), runtime.device)
        self._lent = self._memory()

    def _lend(self, parameter: Any, plain: torch.Tensor) -> None:
        plain.__class__ = type(parameter).__bases__[-1]
        private.exchange(parameter, plain)
        self._changes.callback(private.exchange, parameter, plain)
        self._changes.callback(setattr, parameter, "_handle", vars(parameter).pop("_handle"))

    def _staying(self) -> list[torch.Tensor]:
        return [*self._runtime.model.buffers(), *self._runtime.held.kept.values()]

    def _memory(self) -> list[tuple[torch.UntypedStorage, object]]:
        held = Holdings(self._runtime.model, False)
        with private.as_plain_tensors():
            return [(each.untyped_storage(), _form(each)) for each in held.weights.values()]

    def are_as_lent(self) -> bool:
        """Whether the chunks still have the model's values."""
        try:
            return self._memory() == self._lent
        except RuntimeError:  # One has no storage now.
            return False

    def take_back(self) -> None:
        self._runtime.engine.rearrange(self._layout)
        self._changes.close()
        bring(self._staying(), self._runtime.device)


def bring(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    for each in tensors:
        if not is_on(device, each):
            _become(each, each.detach().to(device, copy=True))


def send(tensors: Sequence[torch.Tensor], device: torch.device) -> None:
    """For small tensors, which are not worth pinning."""
    here = [each for each in tensors if is_on(device, each)]
    for each, home in zip(here, _host_like(here, CPU), strict=True):
        _become(each, home.copy_(each))


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Unlike a new `.data`, this suits a tensor that was made in inference mode."""
    value = value.detach()
    value.__class__ = type(tensor)
    private.exchange(tensor, value)


def _host_like(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    starts = list(accumulate((-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors), initial=0))
    block = host_zeros(starts[-1], torch.uint8, device)
    return [
        _apart(block[start : start + each.nbytes].view(each.dtype)).as_strided(
            each.shape, torch.empty_like(each, device="meta").stride()
        )
        for start, each in zip(starts, tensors, strict=False)
    ]


def _apart(flat: torch.Tensor) -> torch.Tensor:
    """The same memory with a storage of its own, or else a library that saves it would take it to be tied."""
    own = flat.new_empty(0)
    if flat.numel():
        own.set_(torch.from_numpy(flat.view(torch.uint8).numpy()).untyped_storage())
    _ON_HOST.add(own.untyped_storage())
    return own
