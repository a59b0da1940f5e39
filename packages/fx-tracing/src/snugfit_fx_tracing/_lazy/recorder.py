"""Turns the operators of a constructor into meta tensors and entries in the ledger."""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import DispatchMode
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger, operators
from snugfit_fx_tracing._lazy.disguise import Disguise
from snugfit_fx_tracing._lazy.recipes import InitStep, StorageContents, ViewLayout

_CPU, _META = torch.device("cpu"), torch.device("meta")


@contextmanager
def recording() -> Iterator[None]:
    private.import_dynamo()
    disguise = Disguise()
    # A tensor made in inference mode has no version counter to show a later write.
    grad_mode = torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad()
    with (
        torch.inference_mode(False),
        grad_mode,
        disguise,
        DispatchMode(partial(_dispatch, disguise, _import_depth())),
    ):
        yield


def _import_depth() -> int:
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code.co_filename == "<frozen importlib._bootstrap>" for frame, _ in frames)


def _dispatch(
    disguise: Disguise, import_depth: int, op: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    tensors = private.instances((args, kwargs), torch.Tensor)
    if any(map(private.has_dispatch, tensors)):
        return NotImplemented  # The subclass turns it into plain operators, which come back here.
    with private.without_torch_function():
        if not any(tensor.is_meta for tensor in tensors) and _import_depth() > import_depth:
            return op(*args, **kwargs)  # The constants of a module imported on demand outlive the model.
        if op is torch.ops.aten.lift_fresh.default:
            # `torch.tensor(...)`. What `from_numpy` makes stays real: the array can still change it.
            owned = not tensors[0].is_meta and tensors[0].untyped_storage().resizable()
            return ledger.constant(tensors[0]) if owned else tensors[0]
        if not _is_recorded(op, tensors, kwargs.get("device"), disguise.in_recorded_call):
            return op(*args, **kwargs)
        arguments = private.named_arguments(op, args, kwargs)
        if private.instances(arguments, torch.ScriptObject):
            raise SnugfitError(
                f"{op} cannot be repeated later, so LazyInitContext cannot record it. "
                "Call it outside the context, on real tensors."
            )
        writes = operators.writes(op, arguments)
        written = private.instances([arguments.get(name) for name in writes], torch.Tensor)
        if not all(tensor.is_meta for tensor in written):
            return _write_to_real(op, arguments, written)
        if not disguise.in_recorded_call:
            disguise.clear_unseen()
            ledger.notice_writes(tensors)
            counted = [arguments.get(name) for name in private.written_arguments(op)]
            disguise.unseen += private.instances(counted, torch.Tensor)
        return _record(op, arguments, writes)


def _is_recorded(op: Any, tensors: list[torch.Tensor], device: Any, in_recorded_call: bool) -> bool:
    if any(map(ledger.entry_of, tensors)):
        return True
    if device == _META:  # Either torch's own code follows a recorded tensor, or the model asks for it.
        return in_recorded_call
    if op.overloadpacket in operators.READS_ONLY_SHAPE:
        return device is not None or not tensors[0].is_meta
    return not tensors and "device" in private.argument_names(op)


def _write_to_real(op: Any, arguments: dict[str, Any], written: list[torch.Tensor]) -> Any:
    if any(tensor.is_meta for tensor in written):
        raise SnugfitError(
            f"{op} writes to real and lazy tensors at once. Build them all in LazyInitContext."
        )
    device = written[0].device
    real = private.substitute(
        arguments, torch.Tensor, lambda t: ledger.value_of(t).to(device) if t.is_meta else t
    )
    return _call(op, **real)


def _record(op: Any, arguments: dict[str, Any], writes: dict[str, bool]) -> Any:
    names, function, seed = private.argument_names(op), partial(_call, op), None
    if operators.is_random(op):
        with private.unobserved():
            seed = ledger.draw_seed(arguments.get("generator"))
    for name, value in (("generator", None), ("pin_memory", None), ("device", _CPU)):
        if name in arguments or name in set(names) - set(private.positional_names(op)):
            arguments[name] = value
    result = _shapes(op, arguments, seed)
    tensors = private.instances(result, torch.Tensor)
    if not all(tensor.is_meta for tensor in tensors):
        return result
    taken = [private.meta_storage(tensor) for tensor in private.instances(arguments, torch.Tensor)]
    new = [None if any(t.untyped_storage() is storage for storage in taken) else t for t in tensors]
    if op.overloadpacket in operators.EMPTY and not writes:
        ledger.set_contents(result, StorageContents())
    elif writes or any(tensor is not None for tensor in new):
        if op.overloadpacket in operators.READS_ONLY_SHAPE:
            like = arguments.pop("self")
            function = partial(_call_like, function, like.shape, like.stride(), like.dtype)
        ledger.record(function, arguments, writes, new, seed)
    return result


def _shapes(op: Any, arguments: dict[str, Any], seed: int | None) -> Any:
    """The result on the meta device. Values are made only if a shape or a Python value needs them."""
    on_meta = private.substitute(arguments, torch.Tensor, lambda t: t if t.is_meta else t.to(_META))
    on_meta |= {"device": _META} if "device" in arguments else {}
    try:
        result = _call(op, **on_meta)
        if all(tensor.layout is torch.strided for tensor in private.instances(result, torch.Tensor)):
            return result
    except (NotImplementedError, RuntimeError) as error:
        if not isinstance(error, NotImplementedError) and not operators.may_need_data(op):
            raise
    return _shapes_from_values(partial(_call, op), arguments, seed)


def _shapes_from_values(function: Callable[..., Any], arguments: dict[str, Any], seed: int | None) -> Any:
    with private.unobserved():
        real = private.substitute(arguments, torch.Tensor, lambda t: ledger.value_of(t) if t.is_meta else t)
        pairs = zip(*(private.instances(each, torch.Tensor) for each in (real, arguments)), strict=True)
        given = {id(value): tensor for value, tensor in pairs}
        result = InitStep(function, {}, seed=seed).call(real)
        if any(tensor.layout is not torch.strided for tensor in private.instances(result, torch.Tensor)):
            return result  # A sparse tensor has no one storage to record, and stays real.
        return private.substitute(
            result, torch.Tensor, lambda t: given[id(t)] if id(t) in given else ViewLayout.of(t).on_meta()
        )


def _call(op: Any, /, **arguments: Any) -> Any:
    return op(
        *[arguments.pop(name) for name in private.positional_names(op) if name in arguments], **arguments
    )


def _call_like(function: Any, shape: Any, strides: Any, dtype: torch.dtype, /, **arguments: Any) -> Any:
    return function(self=torch.empty_strided(shape, strides, dtype=dtype, device=_META), **arguments)
