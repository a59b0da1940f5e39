"""A model whose state all fits: its weights and its optimizer stay plain, and only the calls are held."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from snugfit.internal.calls import Inputs, with_leaves
from snugfit.internal.devices import CPU
from snugfit.internal.planning import Trace
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.model import RoomRuntime
from snugfit_elixir_chunk._offload.problem import Setup
from snugfit_elixir_chunk._offload.resident_room import ResidentDevice
from snugfit_elixir_chunk._offload.takeover import is_absent, make_real
from snugfit_elixir_chunk._offload.weights import check_sharing
from snugfit_elixir_chunk._planning.choice import Division
from snugfit_elixir_chunk._planning.search import Choice
from snugfit_elixir_chunk._runtime.own_state import on_device
from snugfit_elixir_chunk._runtime.scaling import unmarked
from snugfit_elixir_chunk._torch_private import convert, unscale_before_step

_CLIPPING = WeakKeyDictionary[torch.optim.Optimizer, Any]()
"""The handle of each optimizer's hook. A model that is fitted again must not keep the old one."""


class ResidentRuntime(RoomRuntime):
    """Nothing moves until `enter`."""

    room: ResidentDevice

    def __init__(self, setup: Setup, held: Holdings, example: Call) -> None:
        model, options, self._asked, device, _, limits, neighbours = setup
        super().__init__(model, options, device, Inputs({}, device, unmarked), neighbours)
        self.room = self.chooser.shared_device = ResidentDevice(setup, held)
        self._device_bytes = limits.device.nbytes
        self.host_bytes = limits.for_activations(device, 0)
        function = example.function
        arguments = self.inputs.cast(function, example.args, example.kwargs)
        self._input_bytes = self.bytes_of(function, *arguments)
        devices = [each.device for each in model.parameters()] or [device]
        self._home = home = next((each for each in devices if each.type != "meta"), CPU)
        self._trained = [each for each in model.parameters() if each.requires_grad]
        self.trace: Trace | None = None
        """Of the example. Weights on the meta device can be traced only while they are taken over."""
        self._whole: Trace | None = None
        """The same, past the gaps that depend on data."""
        self.made: ExitStack | None = None
        """Puts those back on the meta device, until a first call has run."""
        if is_absent(model):
            return
        with self._as_it_will_run():
            if all(each.device == device for each in (*model.parameters(), *model.buffers())):
                self.trace = self.fitted.trace_first(function, *arguments)
                if self.trace.capture.gap and self.holds(0) and not self.holds_example():
                    self._whole = self.fitted.trace_whole(function, *arguments)
                return
            # A trace holds only for the devices that it saw, so the model needs another once it has moved.
            if home != device and any(each.device != home for each in example.tensors):
                example = with_leaves(example, lambda tensor: tensor.to(home))
            self.trace = Trace(self.fitted.call_of(function, example.args, example.kwargs), device)

    @contextmanager
    def _as_it_will_run(self) -> Iterator[None]:
        """With no optimizer, `enter` freezes the model."""
        frozen = self._trained if self._asked.optimizer is None else []
        try:
            for each in frozen:
                each.requires_grad_(False)
            yield
        finally:
            unfreeze(frozen)

    def holds(self, call_bytes: int) -> bool:
        return call_bytes <= self.room.call_bytes(self.trace, self._input_bytes)

    def holds_example(self) -> bool:
        """Under the user's own options. Past a gap it may take half of the device."""
        if (trace := self.trace) is None:
            return False
        own_bytes = min(trace.peak_bytes, self.fitted.options.budget.fixed_bytes or trace.peak_bytes)
        return self.holds(max(own_bytes, self._device_bytes // 2 if trace.capture.gap else 0))

    def is_better(self, division: Division, trace: Trace | None, whole: Callable[[], Trace]) -> bool:
        """Than that offloading. `trace` and `whole` are of the example as it would run there."""
        self.trace = self.trace or trace
        if self.holds_example() or (division.choice.is_on_device and self.holds(division.activations.nbytes)):
            return True
        # The search has tried plain state's place, unless chunks add masters to it or a gap hid the call.
        has_masters = self._asked.optimizer is not None and any(x.itemsize < 4 for x in self._trained)
        if self.trace is None or not (has_masters or self.trace.capture.gap) or not self.holds(0):
            return False
        own, choice = self._whole or (whole() if self.trace.capture.gap else self.trace), division.choice
        if own.capture.gap:
            return False
        if self.trace.capture.gap:
            choice = Choice(choice.table, choice.index, own.seconds)
        return self._seconds_of(own) <= choice.timeline.seconds

    def _seconds_of(self, trace: Trace) -> float:
        """Of its fastest plan beside the plain state, by estimate."""
        limit = self.room.call_bytes(trace, self._input_bytes)
        limit = min(limit, self.fitted.options.budget.fixed_bytes or limit)
        if trace.peak_bytes <= limit:
            return trace.seconds
        point = self.chooser.curve(trace, limit).within(limit) if limit > 0 else None
        return point.seconds if point else math.inf

    def enter(self) -> None:
        optimizer, norm = self._asked.optimizer, self._asked.max_grad_norm
        if is_absent(self.model):
            check_sharing(self.model)
            self.made = make_real(self.model, self.device)
        self._neighbours.admit()
        move(self.model, optimizer, self.device)
        stop_clipping(optimizer)
        if optimizer is None:
            self.model.requires_grad_(False)
            return
        vars(optimizer).update(grad_norm=None, loss_scale=1.0)
        if norm is not None:
            _CLIPPING[optimizer] = optimizer.register_step_pre_hook(partial(_clip, norm))
            unscale_before_step(optimizer)

    def undo(self) -> None:
        if self.made:
            self.made.close()
        move(self.model, self._asked.optimizer, self._home)
        stop_clipping(self._asked.optimizer)
        unfreeze(self._trained)


def unfreeze(weights: list[nn.Parameter]) -> None:
    for each in weights:
        with torch.inference_mode(each.is_inference()):  # torch allows it for such a tensor only there.
            each.requires_grad_()


def stop_clipping(optimizer: torch.optim.Optimizer | None) -> None:
    if optimizer is not None and optimizer in _CLIPPING:
        _CLIPPING.pop(optimizer).remove()


def can_be_resident(setup: Setup) -> bool:
    """Masters and shards need chunks."""
    weights, dtype = list(setup.model.parameters()), setup.asked.dtype
    is_cast = any(dtype not in (None, each.dtype) for each in weights if each.is_floating_point())
    has_master = dtype is not None and dtype.itemsize < 4 and setup.asked.optimizer is not None
    return setup.ranks.size == 1 and not (is_cast or has_master)


def _clip(max_norm: float, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """A closure makes the gradients, so it must run first."""
    weights = [each for group in optimizer.param_groups for each in group["params"]]

    def clipped(closure: Callable[[], Any] | None) -> Any:
        loss = None if closure is None else closure()
        vars(optimizer)["grad_norm"] = nn.utils.clip_grad_norm_(weights, max_norm).item()
        return loss

    if (closure := kwargs.get("closure", args[1] if args[1:] else None)) is None:
        return clipped(None)
    return args[:1], {"closure": partial(clipped, closure)}


def move(model: nn.Module, optimizer: torch.optim.Optimizer | None, device: torch.device) -> None:
    """With the gradients and the optimizer's state. As in torch, a step count may stay on the CPU."""
    if any(each.device != device and not each.is_meta for each in (*model.parameters(), *model.buffers())):
        convert(model, lambda each: each if each.is_meta else each.to(device))
        held = Holdings(model, optimizer is not None)
        for name, spots in held.spots.items():  # `to` does not see all that lies beside a weight's codes.
            moved = held.parts[name].to(device) if name in held.parts else held.parameters[name].data
            for spot in spots:
                spot.set(moved)
        for group in optimizer.param_groups if optimizer else ():
            stays = () if group.get("fused") or group.get("capturable") else ("step",)
            for state in filter(None, map(optimizer.state.get, group["params"])):  # type: ignore[union-attr]
                state.update(on_device(state, device, stays))
