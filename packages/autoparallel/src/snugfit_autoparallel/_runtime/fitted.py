"""The model that `snugfit.fit` returns for a mesh."""

import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from snugfit import BudgetError, SnugfitError
from snugfit.internal.calls import ACTIVITY, Inputs, Sealed, with_leaves
from snugfit.internal.planning import (
    DeviceOptions,
    FitOptions,
    FitRuntime,
    Journal,
    ModelState,
    name_of,
    unfitted,
    window_onto,
)
from snugfit.internal.text import warn
from snugfit.plugin import Call
from snugfit_autoparallel._comm.courier import Courier, Purpose
from snugfit_autoparallel._comm.rank import Rank, Teammates, members
from snugfit_autoparallel._lower.local import Fitting
from snugfit_autoparallel._lower.seeds import keeping_generators
from snugfit_autoparallel._planning.search import ShardingProblem
from snugfit_autoparallel._runtime.journal import noted
from snugfit_autoparallel._runtime.layout import MeshLayout
from snugfit_autoparallel._runtime.lowering import Lowering
from snugfit_autoparallel._runtime.parameters import Parameters, check_that_ranks_agree
from snugfit_autoparallel._runtime.passes import forward_pass, watch_backward
from snugfit_autoparallel._runtime.room import MeshRoom, ShortOfRoom
from snugfit_autoparallel._runtime.split_calls import SplitCalls, has_dtensors
from snugfit_autoparallel._runtime.state import MeshState, check_optimizer, rows_spec
from snugfit_autoparallel._runtime.steps import before_step
from snugfit_autoparallel._runtime.whole_calls import WholeCalls
from snugfit_autoparallel._strategies.flow import DataFlow, UnsplittableError
from snugfit_autoparallel._strategies.given import plain_model


def fit_on_mesh(window: Any, mesh: Any, data_parallel: Any, given: Mapping[str, Any]) -> Any:
    model, options = unfitted(window)
    asked = DeviceOptions(
        *(given[x] for x in ("optimizer", "device_budget", "host_budget", "dtype", "max_grad_norm"))
    )
    if asked.optimizer is not None and asked.dtype is torch.float16:
        raise SnugfitError("On a mesh no loss is scaled, so float16 gradients would underflow. Use bfloat16.")
    layout = MeshLayout.of(
        mesh, data_parallel, None if given["device"] is None else torch.device(given["device"])
    )
    if layout.split_axes and options and not options.budget.is_auto and options.budget.fixed_bytes is None:
        raise SnugfitError('A split call takes a size for its budget, not "min". Try `snugfit limit --mesh`.')
    with (channel := Courier.current().channel).together(), torch.inference_mode(False):
        check_optimizer(plain_model(model), asked.optimizer)
        trained = [name for name, each in model.named_parameters() if each.requires_grad]
        kind = f"optimizer={type(asked.optimizer).__name__}"
        check_that_ranks_agree(model, f"{data_parallel=}", f"dtype={asked.dtype}", kind, *trained)
        runtime = MeshRuntime(model, layout, options or FitOptions(), asked)
        channel.collect(None)
    return window_onto(model, runtime)


class MeshRuntime(Sealed):
    def __init__(
        self, model: nn.Module, layout: MeshLayout, options: FitOptions, asked: DeviceOptions
    ) -> None:
        self.model, self._layout, self._asked, self._courier = model, layout, asked, Courier.current()
        self.journal, rank = Journal(is_of_device=True), Rank.of(layout.device_mesh, layout.links)
        self.options = replace(options, journal=self.journal)
        casts = {x.dtype: asked.dtype for x in model.parameters() if asked.dtype and x.is_floating_point()}
        self._inputs, self._has_seen_a_call = Inputs(casts, layout.device), not casts
        self._parameters = Parameters(model, layout.device_mesh, rank, layout.device)
        self._state = MeshState(self._parameters, asked)
        self._room = MeshRoom(self._state, asked)
        self._state.take_over()
        self.journal.device, self.journal.budget_bytes = layout.device, self._room.budget_bytes
        self._follow_state()
        self._split: SplitCalls | None = None
        if count := layout.split_axes:
            (mesh, links), team = layout.split(), Teammates(members(layout.device_mesh, range(count)))
            own = Rank(links.shape, rank.coordinate[:count], rank.groups[:count], links)
            self._split = SplitCalls(self._parameters, Lowering(model, self, own, team, links), mesh)
        if (optimizer := asked.optimizer) is not None:
            vars(optimizer).update(grad_norm=None, loss_scale=1.0)
            optimizer.register_step_pre_hook(partial(before_step, self._courier, asked.max_grad_norm))
            optimizer.register_step_post_hook(self.journal.note_step)

    def _follow_state(self) -> None:
        """Once it has moved."""
        layout, state = self._layout, self._state
        axes = list(range(layout.device_mesh.ndim))
        self._fetches = state.fetches(axes[layout.split_axes :], layout.links)
        self._whole = WholeCalls(
            self._parameters, state.fetches(axes, layout.links), self._room, self.options
        )

    def state(self) -> ModelState:
        why = "a rank's shard of it does not all fit beside a call"
        return ModelState(bool(self._state.on_host), why, self._state.placements(), self._room.peak_bytes)

    def problem(self, flow: DataFlow, gathers: bool) -> ShardingProblem:
        room, state, links = self._room, self._state, self._layout.split()[1]
        named, read, options = self._parameters.named, set(flow.parameters.values()), self.options
        pinned = {name: rows_spec(each, len(links.shape)) for name, each in named.items()}
        fetches = {name: self._fetches[name] for name in read}
        idle = state.idle_bytes(read) + room.passing_bytes(gradients := room.planned_gradients())
        if len(links.shape) < self._layout.device_mesh.ndim:  # Other ranks have other batches.
            idle += room.serving_bytes + room.served_gradient_bytes([*read, *gradients]) * flow.trains
        fitting = Fitting(
            options.fuse is not False, options.compile, room.host_bytes, options.budget.fixed_bytes
        )
        return ShardingProblem(
            flow,
            links,
            room.budget_bytes,
            state.factors,
            idle,
            pinned,
            gathers,
            fetches,
            fitting,
            True,
            set(gradients),
            state.has_temporaries,
            advice=room.advice(),
        )

    def terms(self) -> Hashable:
        return self._room.passing_bytes(self._room.planned_gradients()), len(self._state.on_host)

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._run(FitRuntime.call, function, args, kwargs)

    def method(self, method: types.MethodType, args: Any, kwargs: Any) -> Any:
        if not Call(method, args, kwargs).tensors:  # Housekeeping, which one rank may do alone.
            return method(*args, **kwargs)
        return self._run(FitRuntime.method, method, args, kwargs)

    def plan(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._run(FitRuntime.plan, function, args, kwargs)

    def attribute(self, wrapper: Any, name: str) -> None:
        if name == "_ddp_params_and_buffers_to_ignore":  # DDP asks for it as it wraps a model.
            raise SnugfitError(
                "A model on a mesh cannot be wrapped in DistributedDataParallel. Pass data_parallel=True."
            )

    def remake(self) -> NoReturn:
        raise SnugfitError("A sharded model cannot be pickled or copied. Use its state_dict().")

    def _run(self, run: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
        if ACTIVITY.tracing or self._whole.runtime.is_bypassed:
            return function(*args, **kwargs)
        with forward_pass(self._courier):
            self._parameters.refuse_added()
            if self._state.follow_weights():
                self._follow_state()
            if not self._has_seen_a_call:
                self._suit_precision(function, args, kwargs)
            call = Call(function, *self._inputs.cast(function, args, kwargs))
            self._room.start_call(call.tensors)
            if self._split is None:
                self._courier.meet(Purpose.STARTING_A_CALL, (id(self), call.key))
                result, key, scope = self._run_whole(run, call), call.key, self._whole.gathering
            else:
                result, key, scope = self._run_split(self._split, run, call)
            self._room.end_call(result)
        watch_backward(self._courier, result, (id(self), key), scope)
        return result

    def _suit_precision(self, function: Any, args: Any, kwargs: Any) -> None:
        def traced() -> Any:
            return self._whole.run(FitRuntime.trace, function, *self._inputs.cast(function, args, kwargs))

        if not has_dtensors(example := Call(function, args, kwargs)):
            self._inputs.suited_trace(self.model, example, self._asked.dtype, traced)
        self._has_seen_a_call = True

    def _run_whole(self, run: Callable[..., Any], call: Call) -> Any:
        while True:
            try:
                return self._whole.run(run, call.function, call.args, call.kwargs)
            except ShortOfRoom as refusal:
                if not self.make_way(refusal):
                    raise BudgetError(str(refusal), minimum_bytes=refusal.minimum_bytes) from None

    def _run_split(self, split: SplitCalls, run: Callable[..., Any], call: Call) -> tuple[Any, Hashable, Any]:
        self._room.note_gradients()
        selected = (
            self._whole.runtime.call_of(call.function, call.args, call.kwargs)
            if run is not FitRuntime.method
            else call
        )
        lowered, go, key, seed = split.begin(selected, not has_dtensors(call), run is not FitRuntime.plan)
        if not isinstance(lowered, UnsplittableError):
            if run is FitRuntime.plan:
                return lowered.plan, None, None
            return noted(go, lowered, name_of(call.function), self._room, self.journal), key, None
        if run is not FitRuntime.method and "unsplit" not in self.journal.warned:
            self.journal.warned.add("unsplit")
            warn(
                f"{lowered} So each rank runs all of this call, and only the model's state is sharded. "
                "To give each rank a batch of its own instead, pass data_parallel=True."
            )
        with keeping_generators(self._layout.device):  # All ranks are to have the same results.
            torch.default_generator.manual_seed(seed)
            if self._layout.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            return (
                self._run_whole(run, with_leaves(call, split.whole) if has_dtensors(call) else call),
                call.key,
                self._whole.gathering,
            )

    def make_way(self, refusal: BudgetError) -> bool:
        return self._room.stop_expecting_gradients() or self._move_state(refusal)

    def _move_state(self, refusal: BudgetError) -> bool:
        if has_moved := self._room.make_way(refusal):
            self._follow_state()
        return has_moved
