"""Turns a model's parameters into offloaded ones, in place, so that every reference to them holds."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import buffers_of, take_lazy_values
from snugfit.internal.devices import CPU
from snugfit_elixir_chunk import _torch_private as private
from snugfit_elixir_chunk._layout import WeightSpec
from snugfit_elixir_chunk._offload.ahead import made_ahead
from snugfit_elixir_chunk._offload.derived import derive_on_demand, take_derived
from snugfit_elixir_chunk._offload.files import SourceFiles
from snugfit_elixir_chunk._offload.holdings import Holdings, Spot, in_memory_order
from snugfit_elixir_chunk._runtime import shards
from snugfit_elixir_chunk._runtime.engine import Engine
from snugfit_elixir_chunk._runtime.handles import Handle
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._runtime.stores import Bundle, Weight
from snugfit_elixir_chunk._runtime.tensors import OffloadedParameter, offloaded_class

_SHARE_AHEAD, _MOST_AHEAD_BYTES = 16, 2 << 30


class Takeover:
    """`undo` leaves the model as it was, until `fill` has begun."""

    def __init__(self, model: nn.Module, held: Holdings, device: torch.device) -> None:
        self._model, self._held, self._device = model, held, device
        with ExitStack() as changes:
            derive_on_demand(model, changes)
            self._lazy = _lazy_values(model, changes)
            self.files = SourceFiles(self._lazy)
            self._changes = changes.pop_all()
        self.parameters: dict[str, Any] = {}
        """What stands for each weight. That of a part is no parameter of the model."""
        self.weights: dict[str, Weight] = {}
        self.originals: dict[str, torch.Tensor] = {}
        self.returns: list[Callable[[], object]] = []
        """Together they make the weights plain again, on the CPU, with the values that they have by then."""
        self._buffers = [
            (module, name, each) for module in model.modules() for name, each in _buffers_of(module)
        ]
        self._buffer_names = {id(each): name for name, each in model.named_buffers()}

    def replace_weights(self, specs: list[WeightSpec]) -> None:
        held, weights = self._held, self._held.weights
        for spec in specs:
            name, given = spec.name, weights[spec.name]
            weight = self.weights[name] = Weight(spec, held.casts.get(name, given.dtype))
            handle = Handle(weight, self._device, None)
            if name in held.parts:  # Others may hold the same tensor, as they do a table of codes.
                original, order = in_memory_order(given)
                self.parameters[name] = OffloadedParameter.whole(handle)
            else:
                original = offloaded_class(type(given)).whole(handle).requires_grad_(spec.kind.has_gradient)
                self.parameters[name], order = given, []
                self._exchange(given, original)
                vars(given)["_handle"] = vars(original).pop("_handle")
                self._changes.callback(delattr, given, "_handle")
            handle.source, self.originals[name] = self._lazy.get(name, original.detach), original
            stand_in = self.parameters[name]
            stand_in = stand_in if order == sorted(order) else stand_in.permute(order)
            for spot in held.spots.get(name, ()):
                self._set(spot, stand_in)
            own = None if name in held.parts else (type(original), original.requires_grad)
            self.returns.append(
                partial(_make_plain, self.parameters[name], own, order, held.spots.get(name, ()))
            )
        for wrapper in held.wrappers:
            self._exchange(wrapper, private.shell_of(wrapper, self._device))
            self.returns.append(partial(private.exchange, wrapper, private.shell_of(wrapper, CPU)))
        for name, parameter in held.kept.items():
            value = self._lazy.get(name, parameter.detach)().to(self._device)
            self._exchange(parameter, nn.Parameter(value, requires_grad=False))
        for spot, value in held.settings:
            self._set(spot, value)

    def _exchange(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        private.exchange(tensor, other)
        self._changes.callback(private.exchange, tensor, other)

    def _set(self, spot: Spot, value: Any) -> None:
        self._changes.callback(spot.set, spot.get())
        spot.set(value)

    def place_buffers(self) -> None:
        placed: dict[int, torch.Tensor] = {}
        for module, name, buffer in self._buffers:
            if id(buffer) not in placed:
                value = self._lazy[self._buffer_names[id(buffer)]]() if buffer.is_meta else buffer
                placed[id(buffer)] = value.to(self._device)
            buffers_of(module)[name] = placed[id(buffer)]

    def undo(self) -> None:
        self._changes.close()
        for module, name, buffer in self._buffers:
            buffers_of(module)[name] = buffer

    def commit(self, uses_disk: bool) -> None:
        """Lets go of all that would keep a weight's own memory alive."""
        for weight in (each for each in self.weights.values() if uses_disk and each.spec.kind.is_in_file):
            weight.mapped = self.files.map(weight)
        self._changes = ExitStack()
        self._held.parts.clear()

    def values(self, names: Sequence[str], ranks: Ranks) -> Iterator[torch.Tensor]:
        """Rank 0's, in that order."""
        if ranks.rank:
            return (ranks.from_first(torch.empty_like(self.originals[name], device="cpu")) for name in names)
        # Where the CPU is the device, a tensor that is read in would count against its budget.
        in_place = names if self._device.type == "cpu" and ranks.size == 1 else ()
        viewers = {name: self.files.viewer(self.weights[name]) for name in in_place}
        sources = deque(
            (viewers.get(name) or self.parameters[name]._handle.source, self.originals[name].nbytes)
            for name in names
        )
        lazy_bytes = sum(self.originals[name].nbytes for name in names if name in self._lazy)
        return map(ranks.from_first, made_ahead(sources, _room_ahead(lazy_bytes, self._device)))

    def fill(self, bundle: Bundle, values: Iterator[torch.Tensor] | None) -> None:
        """Each weight's own memory goes as soon as it is stored. With no values, the shard has them."""
        for weight in bundle.weights:
            if values is not None:
                shards.put_values(weight, next(values))
            self.parameters[weight.spec.name]._handle.source = None
            original = self.originals.pop(weight.spec.name)
            # The graph of an earlier step may still refer to it.
            with torch.inference_mode(original.is_inference()):
                original.grad, original.data = None, original.new_empty(0)
            self._lazy.pop(weight.spec.name, None)

    def connect(self, engine: Engine) -> None:
        for parameter in self.parameters.values():
            parameter._handle.engine = engine
        for buffer in (*self._model.buffers(), *self._held.kept.values()) if engine.ranks.size > 1 else ():
            buffer.copy_(engine.ranks.from_first(buffer))


def _make_plain(
    offloaded: Any, own: tuple[type, bool] | None, order: list[int], spots: Sequence[Spot]
) -> None:
    """`own` is the class that a parameter had, and whether it was trained."""
    value = offloaded._handle.on_cpu(offloaded._handle.weight.given_dtype)
    for spot in spots:
        spot.set(value.permute(order) if order else value.detach())
    if own is not None:
        value.requires_grad_(own[1]).__class__ = own[0]
        private.exchange(offloaded, value)
        vars(value)["_handle"] = vars(offloaded).pop("_handle")


def is_absent(model: nn.Module) -> bool:
    return any(each.is_meta for each in (*model.parameters(), *model.buffers()))


def make_real(model: nn.Module, device: torch.device) -> ExitStack:
    """Gives the meta parameters and buffers their values, one at a time. Closing the result undoes that."""
    with ExitStack() as changes, torch.inference_mode(False):
        derived, lazy = list(take_derived(model, changes)), _lazy_values(model, changes)
        tensors = {
            name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if name in lazy
        }
        sources = deque((lazy[name], each.nbytes) for name, each in tensors.items())
        values = made_ahead(sources, _room_ahead(sum(size for _, size in sources), device))
        for tensor, value in zip(tensors.values(), values, strict=True):
            real = value.to(device).detach().requires_grad_(tensor.requires_grad)
            real.__class__ = type(tensor)
            private.exchange(tensor, real)
            changes.callback(private.exchange, tensor, real)
        with torch.no_grad():
            for module, name, make in derived:
                setattr(module, name, make())
        return changes.pop_all()


def _room_ahead(lazy_bytes: int, device: torch.device) -> int:
    """Beside a card, values are made ahead: the CPU's memory is not its."""
    return min(lazy_bytes // _SHARE_AHEAD, _MOST_AHEAD_BYTES) * (device.type == "cuda")


def _lazy_values(model: nn.Module, changes: ExitStack) -> dict[str, Callable[[], torch.Tensor]]:
    """A model with no record draws its seeds now. Another attempt is to draw the same."""
    if is_absent(model):
        changes.callback(torch.set_rng_state, torch.get_rng_state())
    lazy = take_lazy_values(model)
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                name = f"{path}.{name}".lstrip(".")
                raise SnugfitError(f"{name!r} is on the meta device. Register it as a buffer.")
    return lazy


def _buffers_of(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return list(module.named_buffers(recurse=False, remove_duplicate=False))


def collect_gradients(parameters: Mapping[str, Any]) -> list[Any]:
    """Diverts each gradient to the engine, for as long as the returned nodes of autograd are kept.

    Autograd might copy a gradient on its way into `.grad`, so it is taken just before.
    """
    nodes = []
    for parameter in (each for each in parameters.values() if each.is_floating_point()):
        wanted = parameter.requires_grad
        with torch.enable_grad():
            nodes.append(torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node)
        parameter.requires_grad_(wanted)
        nodes[-1].register_prehook(partial(_divert, parameter))
    return nodes


def _divert(parameter: OffloadedParameter, gradients: tuple[torch.Tensor | None]) -> tuple[None]:
    if gradients[0] is not None and parameter.requires_grad:
        parameter._handle.engine.receive(parameter._handle.weight, gradients[0])
        for hook in private.post_accumulate_hooks(parameter):
            hook(parameter)
    return (None,)
