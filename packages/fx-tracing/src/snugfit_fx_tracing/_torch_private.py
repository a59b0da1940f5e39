"""Every use of torch's private interfaces in this package."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.utils.checkpoint
from torch._functorch import eager_transforms
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from snugfit.internal.calls import DispatchMode, Fetched, Switch, ThreadPatch, dispatches_itself
from snugfit.plugin import TensorMetadata

T = TypeVar("T", bound=torch.Tensor)
_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}

without_torch_function, without_dispatch = _C.DisableTorchFunction, _C._DisableTorchDispatch
subclasses_are_asked = _C._is_torch_function_enabled
without_subclasses = _C.DisableTorchFunctionSubclass
is_in_a_transform = _C._functorch.is_functorch_wrapped_tensor
"""Of the tensors that `torch.func` gives to the function that it transforms."""
without_autocast = _C._DisableAutocast
below_autograd = _C._AutoDispatchBelowADInplaceOrView
"""Composite operators such as `linear` reach a dispatch mode whole, and grad mode still reads true."""
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
_NO_STORAGE = "this tensor has no data while snugfit traces the model"
_NO_POINTER = (_NO_STORAGE, "Cannot access data pointer of Tensor", "its data is not allocated yet")

SUBCLASS_MAKERS = (
    ThreadPatch(torch.Tensor, "as_subclass"),
    ThreadPatch(torch.Tensor, "_make_subclass", static=True),
)
GRAD_TRANSFORMS = ThreadPatch(eager_transforms, "grad_increment_nesting")
FORWARD_MODE_ENTRIES = (
    ThreadPatch(eager_transforms, "jvp_increment_nesting"),
    ThreadPatch(torch.autograd.forward_ad, "enter_dual_level"),
)

ENGINE_RUNS = ThreadPatch(torch.autograd, "_engine_run_backward")
FUNCTION_CONTEXTS = ThreadPatch(BackwardCFunction, "__init__")
"""`Function.apply` is C++ and often bound at import, so cannot be patched. It first makes a context."""

CHECKPOINT_ENTRIES, CHECKPOINT_EXITS = (
    ThreadPatch(torch.utils.checkpoint._checkpoint_hook, name) for name in ("__enter__", "__exit__")
)
"""`checkpoint` is often bound at import. Its usual kind runs the function inside this context."""


def checkpoint_saves_nothing() -> bool:
    """From a handler of `CHECKPOINT_ENTRIES`. A `context_fn`, as in selective checkpointing, may save."""
    return sys._getframe(3).f_locals.get("context_fn") is torch.utils.checkpoint.noop_context_fn


def is_checkpoint(frame: FrameType) -> bool:
    return frame.f_globals is vars(torch.utils.checkpoint)


def only_saves_inputs(function: type) -> bool:
    """Torch 2.11 begins a checkpoint with such a `Function`, whose backward never runs."""
    return function is getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)


@contextmanager
def hiding_saved_tensor_hooks(hidden: bool) -> Iterator[None]:
    """What a custom `Function` saves as it is traced has no data, and a checkpoint must not count it."""
    switch = torch._C._autograd._saved_tensors_hooks_set_tracing
    before = switch(hidden)
    try:
        yield
    finally:
        switch(before)


def function_of(context: Any) -> Any:
    return context._forward_cls


@contextmanager
def above_autograd() -> Iterator[None]:
    """Autograd runs as it does in eager, but in this thread, and undoes a view without reading its offset."""
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd._force_original_view_tracking(True),  # type: ignore[attr-defined]
    ):
        yield


def is_autograds_own_detach() -> bool:
    """In a mode's handler. Autograd copies a tensor that it saves so, and not through the dispatcher."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Functionalize)


class RecordingMode(DispatchMode):
    unwrap: Callable[[Any, Any, Any, Any], Any] | None = None
    """Is given, in place of the handler, an operator on a subclass that wraps other tensors."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        own = [cls for cls in types if dispatches_itself(cls) and hasattr(cls, "__tensor_flatten__")]
        if self.unwrap and (own := [cls for cls in own if not issubclass(cls, Fetched)]):
            return self.unwrap(func, own, args, kwargs or {})
        return self._handle(func, args, kwargs or {})

    def by_subclass(self, op: Any, classes: Sequence[Any], args: Any, kwargs: Any) -> Any:
        """As in eager, where autograd has spelled out a composite operator before a subclass sees it."""
        if _has_kernel(op, "CompositeImplicitAutograd") and not torch.is_inference_mode_enabled():
            return self.decompose(op, args, kwargs)
        with self:
            for cls in classes:
                if (result := cls.__torch_dispatch__(op, tuple(classes), args, kwargs)) is not NotImplemented:
                    return result
        raise TypeError(f"{classes[0].__name__} does not implement {op}")

    @contextmanager
    def wrapped_by(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        handle = self._handle
        try:
            self._handle = wrap(handle)
            yield
        finally:
            self._handle = handle

    @property
    def is_active(self) -> bool:
        """The model's code is running, and not the handler."""
        return self in _get_current_dispatch_mode_stack()

    def decompose(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs a composite operator's own code, so that autocast and this mode see what it calls."""
        with _C._RestorePythonTLSSnapshot(), self:
            return op._op_dk(_COMPOSITE, *args, **kwargs)


def autocasts_inside(op: Any) -> bool:
    """Inside a dispatch mode: whether autocast passed `op` by, but would act on the operators it calls."""
    if not _has_kernel(op, "CompositeImplicitAutograd"):
        return False
    with _C._RestorePythonTLSSnapshot():
        keys = [key for device, key in _AUTOCAST_KEYS.items() if torch.is_autocast_enabled(device)]
    return bool(keys) and not any(_has_kernel(op, key) for key in keys)


@cache
def _has_kernel(op: Any, key: str) -> bool:
    name = op.name()
    return bool(_C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key))


class WayOut:
    """Contexts that later, from deep inside the modes, run operators as they would run here and now."""

    def __init__(self) -> None:
        self._modes = _get_current_dispatch_mode_stack()
        with _disable_current_modes():
            self._keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()

    @contextmanager
    def observed(self) -> Iterator[None]:
        """Inside `plainly`: the caller's own dispatch modes, such as a FLOP counter, see what really runs."""
        with ExitStack() as modes:
            for mode in self._modes:
                _C._push_on_torch_dispatch_stack(mode)
                modes.callback(_C._pop_torch_dispatch_stack, None)
            yield

    @contextmanager
    def plainly(self) -> Iterator[None]:
        with (
            _disable_current_modes(),
            _C._ForceDispatchKeyGuard(*self._keys),
            _C.DisableTorchFunction(),
            without_autocast(),
        ):
            yield

    @contextmanager
    def as_the_model(self) -> Iterator[None]:
        """With the model's autocast, and with the `__torch_function__` of subclasses."""
        autocast = {device: torch.is_autocast_enabled(device) for device in _AUTOCAST_KEYS}
        with _disable_current_modes(), _C._ForceDispatchKeyGuard(*self._keys), self.observed():
            for device, enabled in autocast.items():
                torch.set_autocast_enabled(device, enabled)
            yield


def without_data(cls: type[T], metadata: TensorMetadata, requires_grad: bool) -> T:
    shape, strides, dtype, device = metadata
    tensor: T = torch.Tensor._make_wrapper_subclass(
        cls, shape, strides=strides, dtype=dtype, device=device, requires_grad=requires_grad
    )
    # Code that goes round the dispatcher gets an error, not a null pointer. Only CUDA builds have the first.
    if forbid := getattr(_C, "_set_storage_access_error_msg", None):
        forbid(tensor, _NO_STORAGE)
    else:
        _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def is_about_missing_data(error: Exception) -> bool:
    return any(text in str(error) for text in _NO_POINTER)


def swap_for(traced: torch.Tensor, real: torch.Tensor) -> None:
    """Turns the object `traced` into an ordinary tensor with the data of `real`, wherever it is held."""
    alias = real.view_as(real) if real.requires_grad else real.detach()
    traced.__class__, alias.__class__ = alias.__class__, traced.__class__
    _C._swap_tensor_impl(traced, alias)


def is_transformed() -> bool:
    """Inside `torch.func.grad` or its kind. `vmap` is not one: it ends in plain operators."""
    innermost = _C._functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() != _C._functorch.TransformType.Vmap


def _compiler() -> Any:
    return sys.modules["torch._dynamo.eval_frame"]


_UNCOMPILED = Switch(
    lambda: _compiler()._stance,
    lambda stance: _compiler()._set_stance(stance),
    lambda stance: type(stance)("force_eager"),
)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Inside it, `torch.compile` runs functions as written."""
    holds = [_UNCOMPILED.hold()] if "torch._dynamo" in sys.modules else []
    try:
        yield
    finally:
        for hold in holds:
            hold.end()


def unfused_scripts() -> AbstractContextManager[None]:
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def global_hook_tables() -> list[dict[Any, Any]]:
    """Those of calls. A lazy model's registration hooks go when it is collected, even during a trace."""
    tables = vars(torch.nn.modules.module).items()
    wanted = (table for name, table in tables if name.startswith("_global_") and "registration" not in name)
    return [table for table in wanted if isinstance(table, dict)]


def variables_with_results(table: dict[str, Any]) -> list[str]:
    """Those among the globals of one of torch's modules that keep a model's tensors from call to call."""
    if table is not vars(torch.nn.utils.parametrize):
        return []
    return ["_cache_enabled", *["_cache"] * bool(table["_cache_enabled"])]


def has_own_code(tensor: torch.Tensor) -> bool:
    """A subclass that changes what operators do, such as a quantised weight. A fake tensor does not."""
    cls = type(tensor)
    if cls is torch.Tensor or cls is torch.nn.Parameter or issubclass(cls, Fetched) or is_fake(tensor):
        return False
    return has_torch_function(cls) or dispatches_itself(cls)


def has_torch_function(cls: Any) -> bool:
    """Even the one that a subclass inherits does something: it gives results that class."""
    return getattr(cls.__torch_function__, "__func__", cls.__torch_function__) is not NO_TORCH_FUNCTION


def is_wrapper(tensor: torch.Tensor) -> bool:
    return has_own_code(tensor) and dispatches_itself(type(tensor))


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def set_generated_body(graph: torch.fx.Graph, rewrite: Callable[[list[str]], list[str]]) -> None:
    graph.on_generate_code(lambda _: rewrite)


def take_shape(tensor: torch.Tensor, view: torch.Tensor) -> None:
    """Gives a data-less tensor the shape and strides of another."""
    with _C._DisableTorchDispatch():
        tensor.data = view


def float32_precision() -> tuple[str, str]:
    """Of CUDA's matrix products and convolutions. The public flags raise if old and new ones are mixed."""
    read = _C._get_fp32_precision_getter
    return read("cuda", "matmul"), read("cuda", "conv")


_SCRIPT_FUNCTIONS, _SCRIPT_METHODS = (
    ThreadPatch(cls, "__call__") for cls in (_C.ScriptFunction, _C.ScriptMethod)
)


@contextmanager
def interpreting_torchscript() -> Iterator[None]:
    """A script that has run a few times keeps a fused kernel that reads raw pointers. Its graph does not."""

    def interpret(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = (script.owner, *args) if isinstance(script, _C.ScriptMethod) else args
        rest = script.schema.arguments[len(given) :]
        if not all(each.name in kwargs or each.has_default_value() for each in rest):
            return original(script, *args, **kwargs)  # For torch's own error.
        filled = (kwargs.get(each.name, each.default_value) for each in rest)
        return _C._jit_interpret_graph(script.inlined_graph, (*given, *filled))

    with _SCRIPT_FUNCTIONS.handled_by(interpret), _SCRIPT_METHODS.handled_by(interpret):
        yield


def computes_with_symbols(frame: FrameType) -> bool:
    """The caches and counters that this reaches, in torch and in SymPy, are no part of a model's state."""
    return frame.f_globals.get("__name__") == "torch.fx.experimental.sym_node"


OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
"""They fill caches of their own as they are used."""
GETTERS = {
    each
    for name, each in vars(torch._C).items()
    if name.startswith(("_get_", "get_", "is_", "_is_")) and isinstance(each, type(len))
}
"""Those that take no argument read one of torch's settings."""
VERSION_OF, BASE_OF = cast(Any, torch.Tensor)._version.__get__, cast(Any, torch.Tensor)._base.__get__
WITHOUT_AUTOCAST = "torch._C._DisableAutocast()"
"""A context manager, for generated code."""


IS_VIEW = torch.Tensor._is_view
