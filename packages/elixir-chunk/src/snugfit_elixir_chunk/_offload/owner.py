"""Answers for all that a model keeps on its device. The first call shows whether the state can stay as it is.

waiting ─▶ resident: plain weights and the plain optimizer, at no cost
   │          │ a call does not fit beside them
   └──────────┴─▶ offloaded: state in chunks, wherever they serve best
"""

import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import ACTIVITY, Sealed, with_leaves
from snugfit.internal.devices import CPU, concrete_device
from snugfit.internal.memory import Memory
from snugfit.internal.planning import DeviceOptions, FitOptions, Ledger, Plan, Trace, unfitted, unwrapped
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.inputs import Inputs
from snugfit_elixir_chunk._offload.model import OffloadRuntime, RoomRuntime
from snugfit_elixir_chunk._offload.resident import Crowded, ResidentDevice, move
from snugfit_elixir_chunk._offload.setup import Setup, offload, suited_trace
from snugfit_elixir_chunk._offload.weights import check_optimizer
from snugfit_elixir_chunk._planning import budgets
from snugfit_elixir_chunk._planning.choice import Division
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._torch_private import unscale_before_step

_CONVERSIONS = frozenset({"to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type", "to_empty"})


class DeviceOwner(Sealed):
    """The runtime of what `offload` returns, and of what `fit` returns for a whole device."""

    def __init__(self, model: Any, device: torch.device | None, asked: DeviceOptions) -> None:
        self.model, options = unfitted(model)
        self._options, self._asked, self._device = options or FitOptions(), asked, device and _usable(device)
        self._runtime: RoomRuntime | None = None
        self._setup: Setup | None = None
        self._has_seen_a_call, self._lock, self._clipping = False, threading.RLock(), list[Any]()
        if asked.optimizer is not None:
            check_optimizer(self.model, asked.optimizer)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._run(RoomRuntime.call, function, args, kwargs)

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if self._runtime is None and not Call(method, args, kwargs).tensors:
            return method(*args, **kwargs)
        return self._run(RoomRuntime.method, method, args, kwargs)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Plan:
        return self._run(RoomRuntime.plan, function, args, kwargs)  # type: ignore[no-any-return]

    def attribute(self, wrapper: Any, name: str) -> Any:
        if name in _CONVERSIONS:
            return partial(self._convert, wrapper, name)
        if name == "offload_plan" and self._runtime is None:
            raise SnugfitError("The model is laid out by its first call. Call it, or its plan(...), first.")
        return self._runtime.room.plan if self._runtime and name == "offload_plan" else None

    def remake(self) -> NoReturn:
        raise SnugfitError(
            "An offloaded model or optimizer cannot be pickled or copied. Use its state_dict()."
        )

    def _run(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if not self._has_seen_a_call and (example := Call(function, args, kwargs)).tensors:
            if ACTIVITY.tracing:
                raise SnugfitError(
                    "A model that has a whole device must have its first call outside any other."
                )
            with self._lock:
                self._meet(example)
        try:
            return run(self._runtime or self._settled(Call(function, args, kwargs)), function, args, kwargs)
        except Crowded as refusal:
            self._make_way(Call(function, args, kwargs), refusal)
        return run(self._runtime, function, args, kwargs)

    def _meet(self, example: Call) -> None:
        if not self._has_seen_a_call and isinstance(self._runtime, OffloadRuntime):
            suited_trace(self._runtime, example, self._asked.dtype)
        self._runtime, self._has_seen_a_call = self._runtime or self._settled(example), True

    def _set_up(self, example: Call | None) -> Setup:
        if self._setup is None or self._runtime is None:
            device = self._device or _device_of(example, self.model)
            ranks = Ranks(device)
            limits = budgets.limits(self._asked, device, self.model.parameters(), ranks)
            self._setup = Setup(self.model, self._options, self._asked, device, ranks, limits)
        return self._setup

    def _settled(self, example: Call) -> RoomRuntime:
        """Resident, unless moving state is needed or makes the step faster."""
        setup = self._set_up(example)
        resident = _Resident(setup, example) if _can_stay_plain(setup) else None
        if resident is not None and resident.holds(None):
            return self._reside(resident.runtime)

        def is_wanted(division: Division) -> bool:
            is_on_device = not division.choice.timeline.peak_bytes(memory=Memory.HOST)
            return not (resident and is_on_device and resident.holds(division.activations.nbytes))

        try:
            self._runtime = offload(setup, example, is_wanted)
        except SnugfitError as obstacle:
            if resident is None or not resident.holds(0):
                raise
            resident.check(obstacle)
        assert self._runtime or resident
        return self._runtime or self._reside(resident.runtime)  # type: ignore[union-attr]

    def _reside(self, runtime: RoomRuntime) -> RoomRuntime:
        optimizer, norm = self._asked.optimizer, self._asked.max_grad_norm
        move(self.model, optimizer, runtime.device)
        if optimizer is None:
            self.model.requires_grad_(False)
        else:
            vars(optimizer).update(grad_norm=None, loss_scale=1.0)
        if optimizer is not None and norm is not None:
            self._clipping.append(optimizer.register_step_pre_hook(partial(_clip, norm)))
            unscale_before_step(optimizer)
        self._runtime = runtime
        return runtime

    def offload(self, example: Call | None) -> OffloadRuntime:
        """Whether or not the state fits. An example is traced as a training call if there is an optimizer."""
        with self._lock, torch.enable_grad():
            if example is not None:
                example = Call(self.model, example.args, example.kwargs)
            if not isinstance(self._runtime, OffloadRuntime):
                self._leave_device(example)
            self._has_seen_a_call |= example is not None
        assert isinstance(self._runtime, OffloadRuntime)
        return self._runtime

    def _make_way(self, example: Call, refusal: Crowded) -> None:
        try:
            if self._runtime and self._runtime.room.waiting_bytes:
                raise SnugfitError("An earlier call still waits for its backward pass, so no state can move.")
            with self._lock:
                self._leave_device(example)
        except SnugfitError as obstacle:
            raise _with_cause(refusal, obstacle) from None

    def _leave_device(self, example: Call | None) -> None:
        """A resident model's card is full, so its state goes by way of the host."""
        setup, optimizer, is_resident = (
            self._set_up(example),
            self._asked.optimizer,
            self._runtime is not None,
        )
        try:
            if is_resident:
                move(self.model, optimizer, CPU)
            self._runtime = offload(setup, example)
        except BaseException:
            if is_resident:
                move(self.model, optimizer, setup.device)
            raise
        while self._clipping:
            self._clipping.pop().remove()

    def _convert(self, wrapper: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Only a conversion that changes nothing is allowed, such as a trainer's `.to(device)`."""
        dtype = self._asked.dtype or next((each.dtype for each in self.model.parameters()), None)
        device = self._runtime.device if self._runtime else self._device
        probe = nn.ParameterList([torch.empty(0, dtype=dtype, device=device or CPU)])
        changed = getattr(probe.requires_grad_(False), name)(*args, **kwargs)[0]
        if name == "to_empty" or changed.dtype != dtype or device not in (None, changed.device):
            raise SnugfitError(
                f"An offloaded model keeps its device and dtype: .{name}() is refused. Use state_dict()."
            )
        self._device = device or (None if changed.is_cpu else _usable(changed.device))
        return wrapper


class _Resident:
    """A model as it would be with all its state on the device. Nothing has moved yet."""

    def __init__(self, setup: Setup, example: Call) -> None:
        model, options, asked, device, _, limits = setup
        runtime = self.runtime = RoomRuntime(model, options, device, Inputs({}, device))
        runtime.room, runtime.host_bytes = ResidentDevice(setup), limits.for_activations(device, 0)
        home = next((each.device for each in model.parameters()), device)
        if any(each.device != home for each in example.tensors) and home != device:
            example = with_leaves(example, lambda tensor: tensor.to(home))
        with torch.set_grad_enabled(torch.is_grad_enabled() and asked.optimizer is not None):
            call = runtime.fitted.call_of(example.function, example.args, example.kwargs)
            self._trace = Trace(call, device)
        self._input_bytes, self._limit = sum(each.nbytes for each in example.tensors), limits.device
        self._own_bytes = options.budget.fixed_bytes or self._trace.peak_bytes
        runtime.chooser.shared_device = runtime.room

    def holds(self, call_bytes: int | None) -> bool:
        """With None, for the call under the user's own options. Past a gap it may take half the device."""
        if call_bytes is None:
            unknown = self._limit.nbytes // 2 if self._trace.capture.gap else 0
            call_bytes = max(min(self._trace.peak_bytes, self._own_bytes), unknown)
        return self.runtime.room.holds(self._trace, self._input_bytes, call_bytes)  # type: ignore[no-any-return]

    def check(self, obstacle: SnugfitError) -> None:
        """Refuses a call that does not fit beside the state, where that cannot be offloaded."""
        self.runtime.room.start_call(self._input_bytes)
        try:
            self.runtime.chooser.for_call(self._trace, Ledger())
        except Crowded as refusal:
            raise _with_cause(refusal, obstacle) from None


def _with_cause(refusal: Crowded, obstacle: SnugfitError) -> BudgetError:
    """Where offloading would help, its refusal has the smallest budgets."""
    if isinstance(obstacle, BudgetError) and (obstacle.minimum_bytes or 0) <= (refusal.minimum_bytes or 0):
        return obstacle
    return BudgetError(f"{refusal} {obstacle}", minimum_bytes=refusal.minimum_bytes)


def _can_stay_plain(setup: Setup) -> bool:
    """Masters, shards and weights that are made on demand all need chunks."""
    weights, dtype = list(setup.model.parameters()), setup.asked.dtype
    is_cast = any(dtype not in (None, each.dtype) for each in weights if each.is_floating_point())
    has_master = dtype is not None and dtype.itemsize < 4 and setup.asked.optimizer is not None
    is_absent = any(each.is_meta for each in (*weights, *setup.model.buffers()))
    return setup.ranks.size == 1 and not (is_cast or has_master or is_absent)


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


def _usable(device: torch.device) -> torch.device:
    if device.type not in ("cpu", "cuda"):
        raise SnugfitError(f"snugfit keeps a model's state on CUDA or the CPU, not on {device}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SnugfitError(
            f"There is no device {device}: torch finds {torch.cuda.device_count()} CUDA devices."
        )
    return concrete_device(device)


def _device_of(example: Call | None, model: nn.Module) -> torch.device:
    given = example.tensors if example else []
    if any(each.is_meta for each in given):
        raise SnugfitError(
            "The example's tensors choose the device that computes, so they cannot be on the meta device."
        )
    devices = (each.device for each in (*given, *model.parameters()))
    device = next((each for each in devices if each.type not in ("cpu", "meta")), CPU)
    if example is None and device == CPU and torch.cuda.is_available():
        raise SnugfitError("No call has shown which device computes. Give snugfit.fit a device.")
    return _usable(device)


def runtime_of(model: Any) -> OffloadRuntime:
    """A checkpoint is written from chunks and read into them, so a model that was resident gets those."""
    if not isinstance(owner := unwrapped(model)[1], DeviceOwner):
        raise TypeError(
            "model must be one that snugfit.offload returned, or snugfit.fit with an optimizer, "
            f"but got {type(model).__name__}."
        )
    return owner.offload(None)
