"""Weights with a shape but no memory. Each operator that is given one brings its chunk in.

Autograd saves these same objects, so the backward pass, a checkpoint's second run, and code outside the
weight's module all get true values, with no hook on any module. A view of one is again such a tensor.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import Fetched, Lease
from snugfit.internal.effects import written_arguments
from snugfit.internal.operators import instances, substitute
from snugfit_elixir_chunk import _torch_private as private
from snugfit_elixir_chunk._runtime.handles import Handle, Residence, fit_together
from snugfit_elixir_chunk._runtime.scaling import LossScale

aten = torch.ops.aten
T = TypeVar("T", bound="OffloadedTensor")
_Tensor: Any = torch.Tensor
# Their last argument has an element for each tensor of the lists.
_INDIVISIBLE = (aten._foreach_addcdiv, aten._foreach_addcmul, aten._foreach_addcdiv_, aten._foreach_addcmul_)


class OffloadedTensor(Fetched):
    """Its storage offset counts from the start of the weight."""

    _handle: Handle
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def whole(cls: type[T], handle: Handle) -> T:
        with torch.inference_mode(False):
            tensor = private.without_data(
                cls, handle.weight.spec.shape, None, None, handle.dtype, handle.device
            )
        tensor._handle = handle
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if private.is_pure_view(op) and isinstance(first := args[0], OffloadedTensor):
            if op is aten.detach.default or (op is aten.t.default and first.ndim <= 2):  # The usual ones.
                order = slice(None, None, -1 if op is aten.t.default else 1)
                return _view(first, first.shape[order], first.stride()[order], first.storage_offset(), first)
            views = op(_geometry(first), *args[1:], **kwargs)
            return substitute(views, torch.Tensor, lambda view: _like(first, view, view.storage_offset()))
        return _handler(op)(op, args, kwargs)

    @staticmethod
    def _lease(tensors: Sequence[torch.Tensor]) -> Lease:
        return _Lease(tensors)

    def _weight_name(self) -> str:
        return self._handle.name

    def _plain(self) -> torch.Tensor:
        return self.detach().clone()

    def data_ptr(self) -> NoReturn:
        raise SnugfitError(
            f"{self._handle.name!r} is offloaded and has no address. A kernel that takes pointers needs "
            "torch.library.custom_op around it, or a clone of the weight."
        )

    def tolist(self) -> Any:
        return self._plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        """It shows no values, as reading them takes every rank."""
        return f"offloaded {self._handle.name}: {str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    @property
    def data(self) -> torch.Tensor:
        return _Tensor.data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is self:
            return
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise SnugfitError(f"{self._handle.name!r} is offloaded, and keeps its shape, dtype and device.")
        if isinstance(value, OffloadedTensor) and is_whole(value) and is_whole(self):
            ours, theirs = self._handle, value._handle
            if (theirs.weight, theirs.epoch, theirs.source) == (ours.weight, ours.epoch, ours.source):
                return
        precise = _real(value)
        if isinstance(self, OffloadedParameter):
            self._handle.part_from_views()
        self.data.copy_(precise.detach())


class OffloadedParameter(OffloadedTensor, torch.nn.Parameter):
    @property
    def _loss_scale(self) -> LossScale:
        return self._handle.engine.scale

    @property
    def grad(self) -> torch.Tensor | None:
        if not self._handle.weight.has_gradient:
            return _Tensor.grad.__get__(self)  # type: ignore[no-any-return]
        return self._stored_gradient()

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            _Tensor.grad.__set__(self, None)
            self._handle.clear(set_to_none=True)
        elif self._handle.weight.bundle.gradients is None:
            raise SnugfitError(
                f"{self._handle.name!r} was frozen when it was offloaded, and has no gradient."
            )
        elif value.shape != self.shape:
            raise RuntimeError(f"{self._handle.name!r} is {list(self.shape)}, but got {list(value.shape)}.")
        elif value is not self._stored_gradient():
            precise = _real(value)
            self._handle.weight.gradient_epoch += 1
            self._stored_gradient()._handle.assign(precise)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """A parametrisation assigns a weight so. Torch's would drop the node that diverts its gradient."""
        if kwargs or len(args) != 1 or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        torch.autograd.graph.increment_version(self)
        return self

    def _stored_gradient(self) -> OffloadedTensor:
        handle = self._handle
        if handle.gradient is None or handle.gradient._handle.epoch != handle.weight.gradient_epoch:
            handle.gradient = OffloadedTensor.whole(handle.of_gradient())
        return handle.gradient  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return torch.nn.Parameter(
            self._handle.on_cpu(self._handle.weight.given_dtype).to(self.device), self.requires_grad
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(
            self._handle.on_cpu(self._handle.weight.given_dtype), self.requires_grad
        ).__reduce_ex__(protocol)


@functools.cache
def offloaded_class(cls: type) -> type[OffloadedParameter]:
    """A library's own parameter keeps its attributes and its class's name, by which others know it."""
    if cls is torch.nn.Parameter:
        return OffloadedParameter
    # The library's would move the weight's scales, or quantise it again.
    conversions = {name: getattr(torch.Tensor, name) for name in ("to", "cpu", "cuda")}
    return type(cls.__name__, (OffloadedParameter, cls), {"__module__": __name__, **conversions})


def is_whole(tensor: OffloadedTensor) -> bool:
    spec = tensor._handle.weight.spec
    is_plain = tensor.is_contiguous() and not tensor.is_neg()
    return is_plain and (tensor.shape, tensor.dtype) == (spec.shape, spec.kind.dtype)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, OffloadedTensor):
        return tensor
    source = tensor._handle.source
    return source() if source is not None and is_whole(tensor) else tensor._plain()


def _geometry(tensor: OffloadedTensor) -> torch.Tensor:
    handle = tensor._handle
    length = handle.weight.numel * handle.dtype.itemsize // tensor.dtype.itemsize
    base = torch.empty(length, dtype=tensor.dtype, device="meta")
    return private.with_lazy_bits(
        base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), tensor
    )


def _like(base: OffloadedTensor, like: torch.Tensor, offset: Any) -> OffloadedTensor:
    return _view(base, like.shape, like.stride(), offset, like)


def _view(
    base: OffloadedTensor, shape: Sequence[int], strides: Sequence[int], offset: Any, like: torch.Tensor
) -> OffloadedTensor:
    """It has the dtype of `like`, and is conjugated or negated if that is."""
    if torch.is_inference_mode_enabled():
        # Autograd gives a view its base's version counter, which an inference tensor cannot take.
        with torch.inference_mode(False):
            return _view(base, shape, strides, offset, like)
    view = private.without_data(OffloadedTensor, shape, strides, offset, like.dtype, base._handle.device)
    view._handle = base._handle.for_views()
    return private.with_lazy_bits(view, like)


def _start_of(held: torch.Tensor, dtype: torch.dtype) -> int:
    return int(held.storage_offset()) * held.dtype.itemsize // dtype.itemsize


def _inside(held: torch.Tensor, tensor: OffloadedTensor) -> torch.Tensor:
    if isinstance(tensor, OffloadedParameter):
        return held
    offset = _start_of(held, tensor.dtype) + tensor.storage_offset()
    if tensor.dtype == held.dtype:
        view = held.as_strided(tensor.shape, tensor.stride(), offset)
    else:
        view = held.new_empty(0, dtype=tensor.dtype)
        view.set_(held.untyped_storage(), offset, tensor.shape, tensor.stride())
    return private.with_lazy_bits(view, tensor)


@functools.cache
def _handler(op: Any) -> Callable[[Any, Sequence[Any], dict[str, Any]], Any]:
    if "c10d" in op.namespace:  # They write with no word of it in their schemas, and after they return.
        raise SnugfitError(
            f"{op} cannot take an offloaded weight or gradient. Those are the same on all ranks already."
        )
    if "_foreach_" in op.__name__ and not (op.overloadpacket in _INDIVISIBLE and "Tensor" in op.__name__):
        return _by_item
    if private.is_mutable(op):
        return _write
    return _run if private.may_alias(op) else _read


def _read(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Weights that never leave the device need no holding, which would slow the launches down."""
    real = None
    for at, each in enumerate(args):
        if isinstance(each, OffloadedTensor):
            if (held := each._handle.resident()) is None:
                return _run(op, args, kwargs)
            real = real or list(args)
            real[at] = _inside(held, each)
    return _run(op, args, kwargs) if real is None else op(*real, **kwargs)


def _by_item(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operator over lists of tensors would need all of them on the device at once."""
    results: list[Any] = []
    for at in range(len(args[0])):
        own = [each[at : at + 1] if isinstance(each, list) else each for each in args]
        result = (_write if private.is_mutable(op) else _run)(op, own, kwargs)
        results += result if op._schema.returns else ()
    return results if op._schema.returns else None


def _write(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not (written := list(instances(written_arguments(op, args, kwargs), OffloadedTensor))):
        return _run(op, args, kwargs)
    target, handle = written[0], written[0]._handle
    if op is aten.detach_.default:
        return target
    if torch.Tag.inplace_view in op.tags:
        raise SnugfitError(f"{handle.name!r} is offloaded, so {op} cannot change its shape or storage.")
    is_pointwise = len(written) == 1 and (torch.Tag.pointwise in op.tags or "_foreach_" in op.__name__)
    has_master = handle.weight.spec.kind.has_master and not handle.is_gradient and handle.source is None
    if is_whole(target) and op is aten.copy_.default:
        handle.assign(_real(args[1]))
    elif is_whole(target) and op is aten.zero_.default and handle.is_gradient:
        handle.check()
        handle.clear(set_to_none=False)
    elif is_pointwise and has_master and target.dtype == handle.dtype:
        _write_master(op, args, kwargs, handle)
    else:
        return _run(op, args, kwargs, written)
    return target if op._schema.returns else None


def _write_master(op: Any, args: Sequence[Any], kwargs: dict[str, Any], handle: Handle) -> None:
    """A small change, such as a decay, would vanish in the rounded values."""
    master = handle.on_cpu().to(handle.device)

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype != handle.dtype:
            return tensor
        own = tensor._handle if isinstance(tensor, OffloadedTensor) else None
        if own and own.weight is handle.weight and not own.is_gradient and own.source is None:
            return master.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.to(master.dtype)

    wide_args, wide_kwargs = substitute((tuple(args), kwargs), torch.Tensor, widened)
    op(*wide_args, **wide_kwargs)
    handle.assign(master)


def _run(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: Sequence[OffloadedTensor] = ()
) -> Any:
    operands = _Operands((*written, *_offloaded_in(args), *_offloaded_in(kwargs.values())))
    targets = dict.fromkeys([each._handle for each in written])
    try:
        operands.take(operands.tensors)
        for handle in targets:
            handle.meet_to_write()
        real_args = list(map(operands.real, args))
        real_kwargs = {name: operands.real(each) for name, each in kwargs.items()}
        result = op(*real_args, **real_kwargs)
        for handle in targets:
            handle.write_back(operands.values[handle], is_copy=handle not in operands.pinned)
        return operands.outside(result)
    finally:
        operands.let_go()


class _Operands(Residence):
    def __init__(self, tensors: Sequence[OffloadedTensor]) -> None:
        super().__init__()
        self.tensors = {each._handle: each for each in tensors}
        self._given: dict[int, OffloadedTensor] = {}

    def real(self, value: Any) -> Any:
        if isinstance(value, OffloadedTensor):
            self._given[id(inner := _inside(self.values[value._handle], value))] = value
            return inner
        return list(map(self.real, value)) if isinstance(value, list) else value

    def outside(self, value: Any) -> Any:
        """No reference into a block may outlive the operator."""
        if not isinstance(value, torch.Tensor):
            return type(value)(map(self.outside, value)) if isinstance(value, list | tuple) else value
        if id(value) in self._given:
            return self._given[id(value)]
        for handle, held in self.values.items():
            if private.shares_memory(value, held):
                offset = value.storage_offset() - _start_of(held, value.dtype)
                if 0 <= offset * value.dtype.itemsize < max(held.nbytes, 1):
                    return _like(self.tensors[handle], value, offset)
        return value


class _Lease(Residence):
    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors
        self._handles = dict.fromkeys([x._handle for x in tensors if isinstance(x, OffloadedTensor)])

    def has_room(self) -> bool:
        return fit_together(self._handles)

    def fetch(self) -> list[torch.Tensor]:
        """Each keeps its `requires_grad`, by which `matmul` decides whether to copy it for each batch."""
        self.values = {each: held for each in self._handles if (held := each.resident()) is not None}
        if len(self.values) < len(self._handles):
            self.take(self._handles)
        return [
            _inside(self.values[x._handle], x).requires_grad_(x.requires_grad)
            if isinstance(x, OffloadedTensor)
            else x
            for x in self._tensors
        ]


def _offloaded_in(values: Iterable[Any]) -> Iterator[OffloadedTensor]:
    for value in values:
        if isinstance(value, OffloadedTensor):
            yield value
        elif isinstance(value, list):
            yield from _offloaded_in(value)
