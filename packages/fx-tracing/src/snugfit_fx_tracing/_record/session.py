"""Runs a model's Python under a recorder, catching what does not pass through the dispatcher."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import count
from typing import Any

import torch

from snugfit.internal.calls import ACTIVITY, MODULE_CALLS, ThreadPatch
from snugfit.internal.operators import infer
from snugfit.internal.sizes import followed
from snugfit.plugin import Call, OpCall, TensorMetadata
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record import autograd as _autograd
from snugfit_fx_tracing._record.derivatives import with_autograd
from snugfit_fx_tracing._record.folding import Folder
from snugfit_fx_tracing._record.functions import BackwardCall
from snugfit_fx_tracing._record.integers import passing_for_integers
from snugfit_fx_tracing._record.interceptor import Interceptor, catching_conversions
from snugfit_fx_tracing._record.irreversible import stopping_at_irreversible_calls
from snugfit_fx_tracing._record.launches import noting_launches
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.subclasses import unwrapped
from snugfit_fx_tracing._traced import OWN_DISPATCH, Untraceable, drop_disguises

# Past this a method is a decoding or sampling loop. One graph of it would be traced anew for each length.
_MOST_STEPS = 4
_CALLS_DDP = "DistributedDataParallel is called (fit the module inside it, with the loss in its forward)"

_FAST_PATH_CHECKS = ThreadPatch(torch.overrides, "has_torch_function")
"""The last thing that torch's attention modules ask before they run as one operator."""
_AUTOCAST_CACHE = ThreadPatch(torch, "set_autocast_cache_enabled")
"""An autocast that was made before the trace, as a decorator is, would turn the cache back on."""


@contextmanager
def _settings() -> Iterator[None]:
    # The autocast cache would keep traced casts, and a collection would free tensors earlier than eager does.
    cached, collecting = torch.is_autocast_cache_enabled(), gc.isenabled()
    torch.set_autocast_cache_enabled(False)
    gc.disable()
    tracing, ACTIVITY.tracing = ACTIVITY.tracing, True
    try:
        # A TorchScript fuser or Inductor would hand raw pointers to its own kernels.
        with (
            private.unfused_scripts(),
            private.uncompiled(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            _AUTOCAST_CACHE.handled_by(lambda original, _: original(False)),
        ):
            yield
    finally:
        ACTIVITY.tracing = tracing
        torch.set_autocast_cache_enabled(cached)
        if collecting:
            gc.enable()


@cache
def _warm_up() -> None:
    """The first meta kernel imports much of torch. Inside a trace, the garbage of those imports would hold on
    to the model's frames, and so to tensors that eager frees."""
    value = TensorMetadata((2,), (1,), torch.float32, torch.device("cpu"))
    infer(OpCall(torch.ops.aten.add.Tensor, (value, value)))
    infer(OpCall(torch.ops.aten.layer_norm.default, (value, [2])))


def _run_traced(call: Call) -> Any:
    """Source lines are looked for no further out than this frame."""
    return call.function(*call.args, **call.kwargs)


def run_recorded(recorder: Recorder, call: Call, folder: Folder | None = None) -> Any:
    owner, steps = getattr(call.function, "__self__", None), count()

    def enter_module(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is owner and not recorder.runs_as_it_goes and next(steps) >= _MOST_STEPS:
            raise Untraceable("the method calls its model in a loop")
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            # It tells its reducer of each pass, in C++. A replay would not, and the ranks would drift apart.
            recorder.step_aside(_CALLS_DDP)
            recording.close()
            return original(module, *args, **kwargs)
        path = recorder.name_of(module)
        recorder.modules.append(recorder.module_path if path is None else path)
        try:
            if folder is None:
                return original(module, *args, **kwargs)
            return folder.call(module, partial(original, module, *args, **kwargs), args, kwargs)
        except Exception:
            recorder.stopped_at = recorder.stopped_at or f"in {recorder.module_path or 'the top level'}"
            raise
        finally:
            recorder.modules.pop()

    def note_fast_path(original: Any, tensors: Any) -> Any:
        recorder.left_fast_path |= sys._getframe(2).f_code.co_name == "forward"
        return original(tensors)

    def step_aside(original: Any, *args: Any, **kwargs: Any) -> Any:
        """A transform wraps its tensors, and a part cannot be computed from inside one."""
        recorder.step_aside("the call uses a torch.func transform or a dual level")
        recording.close()
        return original(*args, **kwargs)

    def differentiate(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.ask_for_autograd()
        return original(*args, **kwargs) if recorder.has_autograd else step_aside(original, *args, **kwargs)

    interceptor = Interceptor(recorder)
    if not recorder.runs_as_it_goes:
        recorder.mode.unwrap = partial(unwrapped, recorder)

    _warm_up()
    with _settings(), OWN_DISPATCH.handled_by(None), ExitStack() as recording:
        try:
            for context in (
                MODULE_CALLS.handled_by(enter_module),
                _autograd.recording_autograd(recorder),
                stopping_at_irreversible_calls(recorder),
                catching_conversions(recorder),
                _FAST_PATH_CHECKS.handled_by(note_fast_path),
                *(patch.handled_by(step_aside) for patch in private.FORWARD_MODE_ENTRIES),
                private.GRAD_TRANSFORMS.handled_by(differentiate),
                private.interpreting_torchscript(),
                noting_launches(recorder) if isinstance(call.function, BackwardCall) else nullcontext(),
                with_autograd(recorder, interceptor) if recorder.has_autograd else private.below_autograd(),
            ):
                recording.enter_context(context)
            with (
                interceptor,
                recorder.mode,
                passing_for_integers() if followed() else nullcontext(),
            ):
                return _run_traced(call)
        finally:
            recorder.mode.unwrap = None
            drop_disguises(recorder.alive.values())
