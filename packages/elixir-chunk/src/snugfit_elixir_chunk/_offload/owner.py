"""Answers for all that a model keeps on its device. The first call shows whether the state can stay as it is.

waiting ─▶ resident: plain weights and the plain optimizer, at no cost
   │          │ a call does not fit beside them
   └──────────┴─▶ offloaded: state in chunks, wherever they serve best
"""

import gc
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import ACTIVITY, Sealed
from snugfit.internal.devices import CPU, concrete_device
from snugfit.internal.planning import (
    Crowded,
    DeviceOptions,
    FitOptions,
    Journal,
    ModelState,
    Plan,
    fitted_parts,
    unfitted,
    unwrapped,
)
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.model import OffloadRuntime, RoomRuntime
from snugfit_elixir_chunk._offload.problem import Setup
from snugfit_elixir_chunk._offload.release import ModelAsGiven, release
from snugfit_elixir_chunk._offload.resident import ResidentRuntime, can_be_resident, move, stop_clipping
from snugfit_elixir_chunk._offload.setup import offload, suited_trace
from snugfit_elixir_chunk._offload.weights import check_optimizer
from snugfit_elixir_chunk._planning import budgets
from snugfit_elixir_chunk._runtime.ranks import Ranks
from snugfit_elixir_chunk._torch_private import step_by_class

_CONVERSIONS = frozenset({"to", "cpu", "cuda", "half", "bfloat16", "float", "double", "type", "to_empty"})


class DeviceOwner(Sealed):
    """The runtime of what `offload` returns, and of what `fit` returns for a whole device."""

    def __init__(self, model: Any, device: torch.device | None, asked: DeviceOptions) -> None:
        self.model, options = unfitted(model)
        self._asked, self._device = asked, device and usable(device)
        self._runtime: RoomRuntime | None = None
        self._setup: Setup | None = None
        self._has_seen_a_call, self._lock = False, threading.RLock()
        self._meeting: int | None = None
        """The thread that traces a call to lay the model out."""
        if asked.optimizer is not None:
            check_optimizer(self.model, asked.optimizer)
            step_by_class(asked.optimizer)
        self.journal, self._why_offloaded = Journal(is_of_device=True), "it does not all fit beside a call"
        self.journal.budget_bytes = asked.device_bytes
        self._step_hook: object = None
        self._released: ModelState | None = None
        self.options = replace(options or FitOptions(), journal=self.journal)

    def state(self) -> ModelState | None:
        """For `snugfit.report`. None until the model has been laid out; after `release`, as it last was."""
        if self._runtime is None or self._setup is None:
            return self._released
        plan, why = self._runtime.room.plan, self._why_offloaded
        if not can_be_resident(self._setup):
            why = "ranks share it" if self._setup.ranks.size > 1 else "it computes in another dtype"
        return ModelState(isinstance(self._runtime, OffloadRuntime), why, plan._placements, plan.device_bytes)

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
        if name == "_ddp_params_and_buffers_to_ignore":  # DDP asks for it as it wraps a model.
            raise SnugfitError(
                "A model with a device_budget shards itself over the ranks, so it cannot be wrapped in "
                "DistributedDataParallel. Under accelerate, fit the accelerator instead of the model: "
                "accelerator = snugfit.fit(Accelerator(), device_budget=...)."
            )
        if name == "release_device":
            return self.release
        if name == "offload_plan" and self._runtime is None:
            raise SnugfitError("The model is laid out by its first call. Call it, or its plan(...), first.")
        return self._runtime.room.plan if self._runtime and name == "offload_plan" else None

    def release(self) -> None:
        """Makes the model and its optimizer plain again, on the CPU. A later call lays them out anew."""
        with self._lock:
            self._released = (state := self.state()) and state._replace(is_current=False)
            if isinstance(self._runtime, ResidentRuntime):
                self._runtime.made = None
                self._runtime.undo()
                move(self.model, self._asked.optimizer, CPU)
            elif isinstance(self._runtime, OffloadRuntime):
                release(self._runtime, self._asked.optimizer)
            was_laid_out, self._runtime, self._has_seen_a_call = self._runtime is not None, None, False
        if was_laid_out:
            gc.collect()  # The chunks refer to one another, and the next owner counts what is free.

    def remake(self) -> NoReturn:
        raise SnugfitError(
            "An offloaded model or optimizer cannot be pickled or copied. Use its state_dict()."
        )

    def _run(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if self._meeting == threading.get_ident():  # That call makes another, as a loss calls its model.
            return function(*args, **kwargs)
        origin = (before := self._runtime) or ModelAsGiven(self.model)
        try:
            return self._attempt(run, function, args, kwargs)
        except BudgetError as refusal:
            if isinstance(origin, ModelAsGiven | ResidentRuntime) and self._runtime not in (None, before):
                traceback.clear_frames(refusal.__traceback__)  # They hold the tensors of the parts that ran.
                self._go_back(origin, refusal)
            raise

    def _attempt(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        is_first = self._runtime is None
        if not self._has_seen_a_call:
            self._meet(Call(function, args, kwargs))
        try:
            result = run(runtime := self._runtime, function, args, kwargs)
        except Crowded as error:
            refusal = BudgetError(str(error), minimum_bytes=error.minimum_bytes)
        else:
            if isinstance(runtime, ResidentRuntime):
                runtime.made = None
            if self._step_hook is None and (optimizer := self._asked.optimizer) is not None:
                self._step_hook = optimizer.register_step_post_hook(self.journal.note_step)
            return result
        gc.collect()  # Only now is the traceback gone, and with it the tensors of the parts that ran.
        assert isinstance(runtime, ResidentRuntime)
        with self._laying_out():
            self._make_way(runtime, Call(function, args, kwargs), refusal, is_first)
        return run(self._runtime, function, args, kwargs)

    def _make_way(self, runtime: ResidentRuntime, call: Call, refusal: BudgetError, is_first: bool) -> None:
        try:
            if is_first and runtime.made:  # From the meta device, no weight has to pass the host.
                runtime.undo()
                self._runtime = None
            self._leave_device(call)
        except SnugfitError as obstacle:
            self._has_seen_a_call &= self._runtime is not None
            raise _with_cause(refusal, obstacle) from None

    def _go_back(self, origin: ModelAsGiven | ResidentRuntime, refusal: BudgetError) -> None:
        """Past a gap, a call can be refused after the state has moved for it."""
        runtime, optimizer = self._runtime, self._asked.optimizer
        with self._lock:
            if isinstance(runtime, ResidentRuntime):
                runtime.undo()
            elif isinstance(runtime, OffloadRuntime):
                if isinstance(origin, ModelAsGiven) and (obstacle := origin.obstacle(runtime)):
                    refusal.add_note(f"The model stays offloaded, as {obstacle}. It can be fitted again.")
                    return
                release(runtime, optimizer)
            self._runtime = runtime = None
            gc.collect()
            if isinstance(origin, ModelAsGiven):
                origin.restore(optimizer)
                self._has_seen_a_call = False
            else:
                origin.enter()
                self._runtime = origin

    @contextmanager
    def _laying_out(self) -> Iterator[None]:
        with self._lock:
            earlier, self._meeting = self._meeting, threading.get_ident()
            try:
                yield
            finally:
                self._meeting = earlier

    def _meet(self, example: Call) -> None:
        if ACTIVITY.tracing:
            raise SnugfitError("A model that has a whole device must have its first call outside any other.")
        with self._laying_out():
            if self._runtime is None:
                self._runtime = self._settled(example)
            elif example.tensors and isinstance(self._runtime, OffloadRuntime) and not self._has_seen_a_call:
                suited_trace(self._runtime, example, self._asked.dtype)
            self._has_seen_a_call |= bool(example.tensors)

    def _holdings(self) -> Holdings:
        """They hold only until the model moves."""
        return Holdings(self.model, self._asked.optimizer is not None)

    def _set_up(self, example: Call | None, held: Holdings) -> Setup:
        if self._setup is None or self._runtime is None:
            device = self._device or _device_of(example, self.model)
            ranks = Ranks(device)
            limits = budgets.limits(self._asked, device, held.tensors, ranks)
            self._setup = Setup(self.model, self.options, self._asked, device, ranks, limits)
            self.journal.device, self.journal.budget_bytes = device, limits.device.nbytes
        return self._setup

    def _settled(self, example: Call) -> RoomRuntime:
        """Resident, unless moving state is needed or makes the step faster."""
        setup = self._set_up(example, held := self._holdings())
        may_stay = (
            can_be_resident(setup) and sum(x.nbytes for x in held.tensors) <= setup.limits.device.nbytes
        )
        resident = ResidentRuntime(setup, held, example) if may_stay else None
        try:
            stays = resident is not None and resident.holds_example()
            if not stays and (
                found := offload(setup, held, example, resident.is_better if resident else None)
            ):
                stop_clipping(self._asked.optimizer)
                return found
        except SnugfitError:  # The call may yet fit beside the plain state.
            if resident is None or not resident.holds(0):
                raise
        assert resident is not None
        resident.enter()
        return resident

    def offload(self, example: Call | None) -> OffloadRuntime:
        """Whether or not the state fits. An example is traced as a training call if there is an optimizer."""
        with self._lock, torch.enable_grad():
            if example is not None:
                example = Call(self.model, example.args, example.kwargs)
            if not isinstance(self._runtime, OffloadRuntime):
                self._leave_device(example)
                self._why_offloaded = "snugfit.offload was called" if example else "a checkpoint needs it so"
            self._has_seen_a_call |= example is not None
        assert isinstance(self._runtime, OffloadRuntime)
        return self._runtime

    def _leave_device(self, example: Call | None) -> None:
        """A resident model's card is full, so its state goes by way of the host."""
        if self._runtime and self._runtime.room.waiting_bytes:
            raise SnugfitError("An earlier call still waits for its backward pass, so no state can move.")
        resident, optimizer = self._runtime, self._asked.optimizer
        try:
            if resident:
                move(self.model, optimizer, CPU)
            held = self._holdings()
            self._runtime = offload(self._set_up(example, held), held, example)
        except BaseException:
            if resident:
                move(self.model, optimizer, resident.device)
            raise
        stop_clipping(optimizer)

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
        self._device = device or (None if changed.is_cpu else usable(changed.device))
        return wrapper


def _with_cause(refusal: BudgetError, obstacle: SnugfitError) -> BudgetError:
    """Where offloading would help, its refusal has the smallest budgets."""
    if isinstance(obstacle, BudgetError) and (obstacle.minimum_bytes or 0) <= (refusal.minimum_bytes or 0):
        return obstacle
    return BudgetError(f"{refusal} {obstacle}", minimum_bytes=refusal.minimum_bytes)


def usable(device: torch.device) -> torch.device:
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
    return usable(device)


def runtime_of(model: Any) -> OffloadRuntime:
    """A checkpoint is written from chunks and read into them, so a model that was resident gets those."""
    owner = unwrapped(model)[1]
    if owner is None and isinstance(model, nn.Module):  # A plugin's window has the model's attributes too.
        owners = (each for each in fitted_parts(model).values() if isinstance(each, DeviceOwner))
        owner = next((each for each in owners if vars(each.model) is vars(model)), None)
    if not isinstance(owner, DeviceOwner):
        raise TypeError(
            "model must be one that snugfit.offload returned, or snugfit.fit with an optimizer, "
            f"but got {type(model).__name__}."
        )
    return owner.offload(None)
