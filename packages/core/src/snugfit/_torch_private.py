"""Torch's private interfaces, as the fitter uses them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
# A snapshot of a pool that does not exist lists no blocks, and so is quick. The numbers must be small ones,
# which Python never frees: torch 2.11 drops a reference to each that it does not own.
_NO_POOL = (255, 255)
unobserved: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
"""A dispatch mode of the user's, such as a FLOP counter, should not see planning's meta tensors."""


def is_transformed() -> bool:
    """Inside `torch.func.grad`, `vmap` or their kind, or under forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def has_storage(tensor: torch.Tensor) -> bool:
    """False for sparse, lazy and wrapped tensors, and for subclasses, which may do anything."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def dispatches_itself(cls: Any) -> bool:
    """A subclass that runs each operator by code of its own, as one that wraps other tensors does."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_traceable(cls: Any) -> bool:
    """Its operators end in those of ordinary tensors: its own, or the ones that it declares it wraps."""
    return not dispatches_itself(cls) or hasattr(cls, "__tensor_flatten__")


def uses_tf32(kind: str) -> bool:
    """`kind` is "matmul" or "convolution". The public flags raise once old and new settings are mixed."""
    backend = torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn.conv  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")


def attention_priority() -> tuple[int, ...]:
    """The order in which `scaled_dot_product_attention` tries its backends."""
    if not _SETTLED and torch.cuda.is_initialized() and torch.backends.cuda.math_sdp_enabled():
        _settle_attention_priority()
    return tuple(torch._C._get_sdp_priority_order())


_SETTLED: list[bool] = []
_FLASH_EFFICIENT_MATH_CUDNN = [1, 2, 0, 3]


def _settle_attention_priority() -> None:
    """Torch moves cuDNN to the front at its first choice on CUDA, which would outdate the first trace."""
    if torch._C._get_sdp_priority_order()[:4] == _FLASH_EFFICIENT_MATH_CUDNN:  # Any other is the user's.
        with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
            attention_choice([torch.empty(0, 1, 1, 8, device="cuda")] * 3, {})
        _SETTLED.append(True)


def allow_writes_with_gradients(results: Iterable[torch.Tensor]) -> None:
    """A graph that needs no gradients runs with them off, and autograd refuses such a write into a view that
    was taken so. The model may have taken it with them on, or have returned no view at all."""
    autograd: Any = torch._C._autograd
    for each in results:
        is_ours = has_storage(each) and each._is_view() and not each.requires_grad
        if is_ours and autograd._get_creation_meta(each) == autograd.CreationMeta.NO_GRAD_MODE:
            autograd._set_creation_meta(each, autograd.CreationMeta.DEFAULT)


def copies_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In a few launches, as a network has hundreds of running statistics."""
    copies = [torch.empty_like(each) for each in tensors]
    if copies:
        torch._foreach_copy_(copies, list(tensors))
    return copies


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass. If the pass fails, `callback` is dropped instead."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_cudnn_benchmark(enabled: bool) -> None:
    """The public flag raises in a process that has frozen torch's flags."""
    _C._set_cudnn_benchmark(enabled)


def allocator_settings() -> tuple[str, bool]:
    """The text that CUDA's allocator was last given, and whether it makes expandable segments."""
    settings = _C._cuda_memorySnapshot(_NO_POOL)["allocator_settings"]
    return settings["PYTORCH_CUDA_ALLOC_CONF"], settings["expandable_segments"]


def set_allocator_settings(text: str) -> None:
    _C._accelerator_setAllocatorSettings(text)


class TorchState:
    """What torch keeps for this thread, and its context managers change."""

    def __init__(self) -> None:
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._function_modes = torch.overrides._get_current_function_mode_stack()
        self._keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
        self._flags = [read() for read, _ in _FLAGS]
        self._in_mode = [vars(_python_dispatch)[name] for name in _IN_MODE]
        self._hooks = _C._autograd._top_saved_tensors_default_hooks(True)

    def restore(self) -> None:
        while _C._len_torch_dispatch_stack():
            _C._pop_torch_dispatch_stack(None)
        for mode in self._dispatch_modes:
            _C._push_on_torch_dispatch_stack(mode)
        while _C._len_torch_function_stack():
            _C._pop_torch_function_stack()
        for mode in self._function_modes:
            _C._push_on_torch_function_stack(mode)
        vars(_python_dispatch).update(zip(_IN_MODE, self._in_mode, strict=True))
        _C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals(self._in_mode[-1])
        while _C._autograd._top_saved_tensors_default_hooks(True) not in (None, self._hooks):
            _C._autograd._pop_saved_tensors_default_hooks()
        for (_, write), value in zip(_FLAGS, self._flags, strict=True):
            write(value)
        self._restore_keys()

    def _restore_keys(self) -> None:
        """A guard puts back the keys that it found, so one is made that found ours, and ended last."""
        outer = _C._ForceDispatchKeyGuard(*self._keys)
        outer.__enter__()
        inner = _C._ForceDispatchKeyGuard(*self._keys)
        inner.__enter__()
        outer.__exit__(None, None, None)
        inner.__exit__(None, None, None)


def _hides_saved_tensor_hooks() -> bool:
    switch = _C._autograd._saved_tensors_hooks_set_tracing
    switch(hides := switch(False))
    return bool(hides)


_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    (_C._get_torch_function_state, _C._set_torch_function_state),
    (_C._get_graph_executor_optimize, _C._set_graph_executor_optimize),
    (_hides_saved_tensor_hooks, _C._autograd._saved_tensors_hooks_set_tracing),
]
_IN_MODE = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)


@contextmanager
def plain_dispatch() -> Iterator[None]:
    """Operators run as written: no autograd, autocast or default device."""
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def attention_choice(args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """The `SDPBackend` that torch would pick. It reads no data."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._DisableAutocast():
        return int(torch.ops.aten._fused_sdp_choice.default(*args, **kwargs))


def efficient_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> object:
    """That backend, whichever the user has enabled."""
    return torch.ops.aten._scaled_dot_product_efficient_attention.default(query, key, value, None, False)


def tensor_without_memory(cls: Any, value: Sequence[Any], requires_grad: bool) -> Any:
    shape, stride, dtype, device = value
    return torch.Tensor._make_wrapper_subclass(
        cls, shape, strides=stride, dtype=dtype, device=device, requires_grad=requires_grad
    )


def onednn_takes(half: torch.dtype) -> bool:
    onednn = torch.ops.mkldnn
    return bool(
        onednn._is_mkldnn_fp16_supported() if half is torch.float16 else onednn._is_mkldnn_bf16_supported()
    )


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """`handle(op, args, kwargs)` runs in place of each operator that autograd passes down."""

    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports dynamo, which takes a second.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def holders_of(tensor: torch.Tensor) -> int:
    """Python counts as one."""
    return int(tensor._use_count())  # type: ignore[attr-defined]


def wait_for_collective(result: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(result)


def has_running_statistics(module: torch.nn.Module) -> bool:
    return isinstance(module, _NormBase) and module.track_running_stats


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers
