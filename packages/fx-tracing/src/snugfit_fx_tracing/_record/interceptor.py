"""Catches what a model asks of a tensor without an operator, and answers as a real tensor would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit.internal.calls import ThreadPatch, dispatches_itself, objects
from snugfit.internal.operators import instances, substitute
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._record import autograd as _autograd
from snugfit_fx_tracing._record import derivatives as _derivatives
from snugfit_fx_tracing._record import subclasses as _subclasses
from snugfit_fx_tracing._record.answers import answer
from snugfit_fx_tracing._record.indices import selected_first
from snugfit_fx_tracing._record.recorder import Recorder
from snugfit_fx_tracing._record.tensors import first_obstacle, why_not_ordinary
from snugfit_fx_tracing._record.views import is_leaf, is_view, lazy_bits_of
from snugfit_fx_tracing._traced import Untraceable, traced_of, value_of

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
    _Tensor.is_shared: "a tensor's storage is read",
    _Tensor.as_strided: "as_strided reads a tensor's storage",
    torch.as_strided: "as_strided reads a tensor's storage",
    _Tensor.__repr__: "a tensor is printed",
    _Tensor.__reduce_ex__: "a tensor is pickled",
    _Tensor.__deepcopy__: "a tensor is deep-copied",
    _Tensor.apply_: "Python code reads the values of a tensor",
    _Tensor.data.__set__: "a tensor's data is replaced",
    _Tensor.grad.__get__: "a gradient is read",
    _Tensor.grad.__set__: "a gradient is set",
    private.VERSION_OF: "a tensor's version is read",
}
_RUNS_BACKWARD = {_Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_INDEXES = {_Tensor.__getitem__, _Tensor.__setitem__}
_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, _Tensor.new_tensor: 1}
# A model may ask these of a tensor subclass that it never computes with, such as its first parameter.
_DESCRIBES = {
    *(getattr(_Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(_Tensor, name).__get__ for name in ("requires_grad", "is_cpu", "is_cuda", "is_meta")),
    *(getattr(_Tensor, name) for name in ("size", "dim", "numel", "is_floating_point", "is_complex")),
}

# Torch calls these with every mode switched off: the first three as it reads a list of tensors.
_NUMBERS = {kind: ThreadPatch(torch.Tensor, f"__{kind.__name__}__") for kind in (float, int, complex)}
_INDEX = ThreadPatch(torch.Tensor, "__index__")


class Interceptor(TorchFunctionMode):
    """Being active, it also turns off the one-operator fast paths of `nn.TransformerEncoderLayer`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._special: dict[Any, Callable[..., Any]] = {
            _Tensor.tolist: lambda tensor: answer(recorder, _Tensor.tolist, (tensor,), "list"),
            _Tensor.__format__: self._format,
            _Tensor.register_hook: lambda tensor, hook: _autograd.record_tensor_hook(recorder, tensor, hook),
            _Tensor.retain_grad: lambda tensor: _autograd.record_retain_grad(recorder, tensor),
            _Tensor.requires_grad_: self._requires_grad,
            _Tensor.requires_grad.__set__: self._set_requires_grad,
            _Tensor.is_leaf.__get__: partial(_either, _Tensor.is_leaf.__get__, self._is_leaf),
            _Tensor.grad_fn.__get__: partial(_either, _Tensor.grad_fn.__get__, self._grad_fn),
            private.BASE_OF: partial(_either, private.BASE_OF, self._base),
            private.IS_VIEW: partial(_either, private.IS_VIEW, lambda t: is_view(recorder.node_of(t))),
            **{
                func: partial(_either, func, lambda t, at=at: lazy_bits_of(recorder.node_of(t))[at])
                for at, name in enumerate(("is_conj", "is_neg"))
                for func in (getattr(torch, name), getattr(_Tensor, name))
            },
        }

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.is_aside:
            # A real subclass may hold traced tensors inside it, and autograd must see their values.
            args, kwargs = substitute((args, kwargs), torch.Tensor, value_of)
            return func(*args, **kwargs)
        tensors = list(instances((args, kwargs), torch.Tensor))
        if private.is_transformed():
            if not recorder.has_autograd:
                raise Untraceable("the call uses a torch.func transform")
            is_ordinary = func not in _NEEDS_DATA and func not in _RUNS_BACKWARD
            if is_ordinary and any(map(private.is_in_a_transform, tensors)):
                return func(*args, **kwargs)
        if subclasses := [each for each in tensors if private.has_own_code(each)]:
            if reason := _subclasses.why_not_traced(recorder, subclasses):
                describes = func in _DESCRIBES
                return func(*args, **kwargs) if describes else recorder.interrupt(reason, func, args, kwargs)
            classes = [each for each in types if each is not _Tensor and private.has_torch_function(each)]
            if classes and private.subclasses_are_asked():
                return _subclasses.by_torch_function(self, func, classes, args, kwargs)
            if func not in _DESCRIBES and _subclasses.needs_own_gradient(args, kwargs):
                return _subclasses.with_own_gradient(recorder, self, func, args, kwargs)
        if recorder.has_autograd and func in _derivatives.WITH_AUTOGRAD:
            return _derivatives.WITH_AUTOGRAD[func](recorder, func, *args, **kwargs)
        if func in self._special:
            return self._special[func](*args, **kwargs)
        if func in _NEEDS_DATA:
            return recorder.interrupt(_NEEDS_DATA[func], func, args, kwargs)
        if func is torch.autograd.grad:
            recorder.ask_for_autograd()
        if func in _RUNS_BACKWARD:
            return recorder.backward(func, args, kwargs)
        if func in _INDEXES and not why_not_ordinary(args[0]):
            args = (*selected_first(*args[:2]), *args[2:])
        if func in _FROM_DATA and len(args) > _FROM_DATA[func]:
            args = self._with_numbers(args, _FROM_DATA[func])
        return func(*args, **kwargs)

    def _with_numbers(self, args: Sequence[Any], at: int) -> Sequence[Any]:
        """`torch.tensor([a, b])` reads the tensors `a` and `b` with every mode switched off."""
        if isinstance(args[at], torch.Tensor) or next(instances(args[at], torch.Tensor), None) is None:
            return args

        def known(tensor: torch.Tensor) -> torch.Tensor:
            values = answer(self._recorder, _Tensor.tolist, (tensor,), "list")
            dtype = tensor.dtype
            with self._recorder.outside():
                return torch.tensor(values, dtype=dtype)

        return (*args[:at], substitute(args[at], torch.Tensor, known), *args[at + 1 :])

    def _format(self, tensor: torch.Tensor, spec: str) -> Any:
        """Models put a count into a message that they need only if a check fails."""
        if tensor.ndim or type(tensor) is not torch.Tensor:
            return self._recorder.interrupt(
                _NEEDS_DATA[_Tensor.__repr__], _Tensor.__format__, (tensor, spec), {}
            )
        return format(answer(self._recorder, _Tensor.item, (tensor,), "item"), spec)

    def _set_requires_grad(self, tensor: torch.Tensor, requires_grad: bool) -> None:
        """Torch never frees what a setter returns."""
        self._requires_grad(tensor, requires_grad)

    def _requires_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if (traced := traced_of(tensor)) and traced.computed is None:
            _autograd.record_requires_grad(self._recorder, tensor, requires_grad)
        elif tensor.requires_grad != requires_grad:
            self._recorder.ask_for_autograd()
            reason = "requires_grad is set on an input or a weight"
            self._recorder.interrupt(reason, _Tensor.requires_grad_, (tensor, requires_grad), {})
        return tensor

    def _is_leaf(self, tensor: torch.Tensor) -> bool:
        return not tensor.requires_grad or is_leaf(*self._recorder.locate(tensor))

    def _grad_fn(self, tensor: torch.Tensor) -> Any:
        """Only the result of a custom `Function` has a node of autograd's while it is traced."""
        if tensor.grad_fn is not None or self._is_leaf(tensor):
            return tensor.grad_fn
        return self._recorder.interrupt("a tensor's grad_fn is read", _Tensor.grad_fn.__get__, (tensor,), {})

    def _base(self, tensor: torch.Tensor) -> Any:
        if not is_view(self._recorder.node_of(tensor)):
            return None
        return self._recorder.interrupt("the base of a view is read", private.BASE_OF, (tensor,), {})


def _either(if_real: Callable[..., Any], if_pending: Callable[..., Any], input: torch.Tensor) -> Any:
    traced = traced_of(input)
    return if_pending(input) if traced and traced.computed is None else if_real(value_of(input))


@contextmanager
def catching_conversions(recorder: Recorder) -> Iterator[None]:
    """Of a tensor into a number or a subclass, which no mode sees."""

    def number(kind: type, original: Any, tensor: torch.Tensor) -> Any:
        if not traced_of(tensor):
            return original(tensor)
        return kind(answer(recorder, _Tensor.item, (tensor,), "item"))

    def index(original: Any, tensor: torch.Tensor) -> Any:
        traced = traced_of(tensor)
        if traced and (traced.metadata.numel != 1 or traced.metadata.dtype.is_floating_point):
            raise TypeError("only integer tensors of a single element can be converted to an index")
        return number(int, original, tensor)

    def subclass(original: Any, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_aside or not recorder.mode.is_active:
            args, kwargs = substitute((args, kwargs), torch.Tensor, value_of)
            return original(*args, **kwargs)
        cls, *tensors = *instances((args, kwargs), type), *instances((args, kwargs), torch.Tensor)
        is_alias = len(args) == 2 and args[1] is cls and not issubclass(cls, torch.nn.Parameter)
        is_alias = is_alias and not objects.slots_of(cls)
        if not is_alias or recorder.runs_as_it_goes or dispatches_itself(cls) or first_obstacle(tensors):
            return recorder.interrupt(f"a tensor is made a {cls.__name__}", original, args, kwargs)
        with private.without_torch_function():
            alias = torch.ops.aten.alias.default(args[0])
        alias.__class__ = cls
        return alias

    with ExitStack() as stack:
        for kind, patch in _NUMBERS.items():
            stack.enter_context(patch.handled_by(partial(number, kind)))
        stack.enter_context(_INDEX.handled_by(index))
        for patch in private.SUBCLASS_MAKERS:
            stack.enter_context(patch.handled_by(subclass))
        yield
