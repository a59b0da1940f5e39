"""One model's side of taking turns. In its turn it is resident or offloaded, as if it were alone."""

import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import ACTIVITY
from snugfit.internal.devices import CPU, hardware
from snugfit.internal.memory import plain_tensors
from snugfit.internal.planning import DeviceOptions
from snugfit.plugin import Call
from snugfit_elixir_chunk._offload.holdings import Holdings
from snugfit_elixir_chunk._offload.model import OffloadRuntime, RoomRuntime
from snugfit_elixir_chunk._offload.neighbours import Neighbours
from snugfit_elixir_chunk._offload.owner import DeviceOwner
from snugfit_elixir_chunk._offload.problem import Setup
from snugfit_elixir_chunk._offload.resident import ResidentRuntime
from snugfit_elixir_chunk._turns.resting import LentWeights, PlainWeights, is_on
from snugfit_elixir_chunk._turns.turns import Turns


class TurnTaker(DeviceOwner, Neighbours):
    def __init__(self, name: str, model: Any, asked: DeviceOptions, turns: Turns) -> None:
        super().__init__(model, turns.device, asked)
        self.name, self.device, self._turns = name, turns.device, turns
        self._plain = PlainWeights(self.model, self.device)
        self.setup = self._setup = Setup(
            self.model, self.options, asked, self.device, turns.ranks, turns.limits, self
        )
        self._lent: LentWeights | None = None
        self._shapes: object = None
        """Of the tensors that it was laid out for."""
        self.weight_bytes = self.scalar_bytes = self._plain_bytes = 0
        self.is_awake = False
        """Its latest turn has not been ended."""
        self.count()

    @property
    def is_offloaded(self) -> bool:
        return isinstance(self._runtime, OffloadRuntime) and self._lent is None

    @property
    def device_bytes(self) -> int:
        """What `rest` would free."""
        runtime = self._runtime
        return runtime.room.state_bytes if runtime and self.is_offloaded else self._plain_bytes

    def count(self) -> None:
        """Its owner may have changed it, or moved it."""
        if self.is_offloaded:
            return
        rounded, whole = hardware(self.device).rounded, (*self._holdings().tensors, *self.model.buffers())
        tensors = [each for tensor in whole for each in plain_tensors(tensor)]
        self.weight_bytes = sum(rounded(each.nbytes) for each in tensors)
        self._plain_bytes = sum(rounded(each.nbytes) for each in tensors if is_on(self.device, each))
        # Each chunk leaves a scalar on the device. This bound does not depend on the layout, or on the order
        # of the calls, so a minimum that is reported holds for later calls too.
        self.scalar_bytes = len(tensors) * rounded(8)
        self._turns.own.remove(tensors)

    def rest(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(self._runtime, OffloadRuntime) and self._lent is None:
                self._lent = LentWeights(self._runtime)
            self._plain.to_host(pins=self.weight_bytes <= self._turns.budget_bytes)
        # A small tensor that was cut from the segment of a large weight would keep all of it.
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        self.is_awake, self._plain_bytes = False, 0

    def wake(self) -> None:
        """Its layout, traces and plans are kept, unless its weights are others now."""
        if self._runtime and self._shapes != self._shapes_now():
            self._forget()
        if self._lent is not None and self._runtime is not None:
            room_bytes = self._turns.budget_bytes - self.held_bytes(())
            if self._lent.are_as_lent() and self._runtime.room.state_bytes <= room_bytes:
                self.make_way()
                with torch.inference_mode(False), torch.no_grad():
                    self._lent.take_back()
                self._lent = None
            else:
                self._forget()
        self.count()
        if isinstance(self._runtime, ResidentRuntime):
            if self.weight_bytes + self.held_bytes(()) <= self._turns.budget_bytes:
                self.admit()
            else:
                self._forget()
        self.model.requires_grad_(False)
        self.is_awake = True

    def release(self) -> None:
        with self._turns.lock, self._turns.own.paused():
            self._forget()

    def _forget(self) -> None:
        self.rest()
        self._runtime, self._lent, self._has_seen_a_call = None, None, False

    def _shapes_now(self) -> object:
        weights, buffers = self.model.named_parameters(), self.model.named_buffers()
        # Chunks belong to the very objects. They are kept alive by the runtime, so their ids are unique.
        is_bound = isinstance(self._runtime, OffloadRuntime)
        found = [(name, each.shape, each.dtype, is_bound and id(each)) for name, each in weights]
        return found, [(name, each.nbytes) for name, each in buffers]

    def held_bytes(self, inputs: Sequence[torch.Tensor]) -> int:
        return self._turns.held_bytes(self, inputs)

    def make_way(self, nbytes: int | None = None) -> None:
        self._turns.make_way(self, nbytes)

    def admit(self) -> None:
        self.make_way(self.weight_bytes + self.held_bytes(()))
        with torch.inference_mode(False), torch.no_grad():
            self._plain.to_device()
        self._plain_bytes = self.weight_bytes

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        """Tensors that come only in a dict are weights to load, so that is no turn."""
        given = [each for each in (*args, *kwargs.values()) if not isinstance(each, dict)]
        if Call(method, given, {}).tensors:
            return self._run(RoomRuntime.method, method, args, kwargs)
        return method(*args, **kwargs)

    def _run(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if ACTIVITY.tracing and self._turns.running is not self:
            raise SnugfitError(
                f"The {type(self.model).__name__} takes turns with other models, so it cannot be called from "
                "inside a fitted one."
            )
        return self._turns.run(self, partial(self._in_turn, run), function, args, kwargs)

    def _in_turn(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        runtime = self._runtime
        try:
            return super()._run(run, function, args, kwargs)
        except BudgetError:
            # Its chunks were cut for another call, and a refusal names what the best chunks would need.
            if not isinstance(runtime, OffloadRuntime) or runtime.room.has_run_a_part:
                raise
        finally:
            if self._runtime is not runtime:
                self._shapes = self._shapes_now()
        self._forget()
        self.wake()
        return self._in_turn(run, function, args, kwargs)

    def _set_up(self, example: Call | None, held: Holdings) -> Setup:
        return self.setup

    def _make_way(self, runtime: ResidentRuntime, call: Call, refusal: BudgetError, is_first: bool) -> None:
        self._forget()
        self._leave_device(call)
        self._has_seen_a_call = self.is_awake = True

    def _go_back(self, origin: object, refusal: BudgetError) -> None:
        """Between its turns it has no place of its own to go back to."""

    def attribute(self, wrapper: Any, name: str) -> Any:
        if name == "device" and hasattr(type(self.model), name):
            return self.device
        return super().attribute(wrapper, name)

    def _convert(self, wrapper: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """It rests for that, and comes back to its own device in its next turn."""
        with self._turns.lock, self._turns.own.paused():
            device = _device_asked(name, args, kwargs)
            if name == "to_empty" or device not in (None, CPU, self.device):
                raise SnugfitError(
                    f"The model takes turns on {self.device}, so .{name}() to {device} is refused. To use "
                    "another device, give that to snugfit.fit."
                )
            args = tuple(x.dtype if isinstance(x, torch.Tensor) else x for x in args if not _is_device(x))
            kwargs = {key: each for key, each in kwargs.items() if key != "device" and each is not None}
            converts = name not in ("to", "cpu", "cuda") or any(x is not None for x in (*args, *kwargs))
            if converts or device == CPU:
                self.rest()
            if converts:
                getattr(self.model, name)(*(each for each in args if each is not None), **kwargs)
                self.rest()  # Where the CPU is the device, that has made its new weights there.
                self.count()
        return wrapper


def _is_device(value: object) -> bool:
    return isinstance(value, str | torch.device) or type(value) is int


def _device_asked(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.device | None:
    given = [*(x.device if isinstance(x, torch.Tensor) else x for x in args), kwargs.get("device")]
    asked = next(filter(_is_device, given), name if name in ("cpu", "cuda") else None)
    if asked is None or name == "type":
        return None
    device = torch.device("cuda", asked) if isinstance(asked, int) else torch.device(asked)
    is_current = device.type == "cuda" and device.index is None and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device
