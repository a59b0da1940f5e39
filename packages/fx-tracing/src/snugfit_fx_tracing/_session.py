"""Runs a model's Python under a recorder, catching what does not pass through the dispatcher."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit._call.capture import ACTIVITY
from snugfit._call.patches import MODULE_CALLS, ThreadPatch
from snugfit._graph.infer import infer
from snugfit._graph.values import instances, substitute
from snugfit.plugin import Call, OpCall, TensorMetadata
from snugfit_fx_tracing import _autograd
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._irreversible import stopping_at_irreversible_calls
from snugfit_fx_tracing._recorder import Recorder
from snugfit_fx_tracing._traced import Traced, Untraceable

_Tensor: Any = torch.Tensor
_NEEDS_DATA = {
    _Tensor.__array__: "a tensor goes to NumPy",
    _Tensor.numpy: "a tensor goes to NumPy",
    _Tensor.__dlpack__: "a tensor goes to another library",
    _Tensor.__cuda_array_interface__.__get__: "a tensor goes to another library",
    _Tensor.data_ptr: "a tensor's address is read, as for a raw kernel",
    _Tensor.untyped_storage: "a tensor's storage is read",
    _Tensor.storage: "a tensor's storage is read",
    _Tensor.storage_offset: "a tensor's storage is read",
    _Tensor.as_strided: "as_strided reads a tensor's storage",
    torch.as_strided: "as_strided reads a tensor's storage",
    _Tensor.__repr__: "a tensor is printed",
    _Tensor.__format__: "a tensor is printed",
    _Tensor.__reduce_ex__: "a tensor is pickled",
    _Tensor.__deepcopy__: "a tensor is deep-copied",
    _Tensor.apply_: "Python code reads the values of a tensor",
    _Tensor.data.__set__: "a tensor's data is replaced",
    _Tensor.grad.__get__: "a gradient is read",
    _Tensor.grad.__set__: "a gradient is set",
}
# Past this a method is a decoding or sampling loop. One graph of it would be traced anew for each length.
_MOST_STEPS = 4
_RUNS_BACKWARD = {_Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, _Tensor.new_tensor: 1}

_FAST_PATH_CHECKS = ThreadPatch(torch.overrides, "has_torch_function")
"""The last thing that torch's attention modules ask before they run as one operator."""


class _Interceptor(TorchFunctionMode):
    """Being active, it also turns off the one-operator fast paths of `nn.TransformerEncoderLayer`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._special: dict[Any, Callable[..., Any]] = {
            _Tensor.tolist: lambda tensor: recorder.answer(_Tensor.tolist, (tensor,)),
            _Tensor.register_hook: lambda tensor, hook: _autograd.record_tensor_hook(recorder, tensor, hook),
            _Tensor.retain_grad: lambda tensor: _autograd.record_retain_grad(recorder, tensor),
            _Tensor.requires_grad_: self._requires_grad,
            _Tensor.requires_grad.__set__: self._set_requires_grad,
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_transformed():
            raise NotImplementedError("the call uses a torch.func transform")
        if func in self._special:
            return self._special[func](*args, **kwargs)
        if func in _NEEDS_DATA:
            return self._recorder.interrupt(_NEEDS_DATA[func], func, args, kwargs)
        if func in _RUNS_BACKWARD:
            raise NotImplementedError("the call runs a backward pass")
        if func in _FROM_DATA and len(args) > _FROM_DATA[func]:
            args = self._with_numbers(args, _FROM_DATA[func])
        return func(*args, **kwargs)

    def _with_numbers(self, args: Sequence[Any], at: int) -> Sequence[Any]:
        """`torch.tensor([a, b])` reads the tensors `a` and `b` with every mode switched off."""
        if isinstance(args[at], torch.Tensor) or next(instances(args[at], torch.Tensor), None) is None:
            return args

        def known(tensor: torch.Tensor) -> torch.Tensor:
            values = self._recorder.answer(_Tensor.tolist, (tensor,))
            dtype = tensor.dtype
            with self._recorder.outside():
                return torch.tensor(values, dtype=dtype)

        return (*args[:at], substitute(args[at], torch.Tensor, known), *args[at + 1 :])

    def _set_requires_grad(self, tensor: torch.Tensor, requires_grad: bool) -> None:
        """Torch never frees what a setter returns."""
        self._requires_grad(tensor, requires_grad)

    def _requires_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if isinstance(tensor, Traced) and tensor.computed is None:
            _autograd.record_requires_grad(self._recorder, tensor, requires_grad)
        elif tensor.requires_grad != requires_grad:
            reason = "requires_grad is set on an input or a weight"
            self._recorder.interrupt(reason, _Tensor.requires_grad_, (tensor, requires_grad), {})
        return tensor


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
            private.UNCOMPILED,
            torch.set_grad_enabled(torch.is_grad_enabled()),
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


def run_recorded(recorder: Recorder, call: Call) -> Any:
    owner, steps = getattr(call.function, "__self__", None), count()

    def enter_module(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is owner and not recorder.runs_as_it_goes and next(steps) >= _MOST_STEPS:
            raise Untraceable("the method calls its model in a loop")
        path = recorder.name_of(module)
        recorder.modules.append(recorder.module_path if path is None else path)
        try:
            return original(module, *args, **kwargs)
        except Exception:
            recorder.stopped_at = recorder.stopped_at or f"in {recorder.module_path or 'the top level'}"
            raise
        finally:
            recorder.modules.pop()

    def note_fast_path(original: Any, tensors: Any) -> Any:
        recorder.left_fast_path |= sys._getframe(2).f_code.co_name == "forward"
        return original(tensors)

    _warm_up()
    with (
        _settings(),
        MODULE_CALLS.handled_by(enter_module),
        _autograd.recording_autograd(recorder),
        stopping_at_irreversible_calls(recorder),
        _FAST_PATH_CHECKS.handled_by(note_fast_path),
        private.interpreting_torchscript(),
        private.below_autograd(),
        _Interceptor(recorder),
        recorder.mode,
    ):
        return _run_traced(call)
