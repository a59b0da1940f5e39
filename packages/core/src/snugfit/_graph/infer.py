"""What an operator returns, found by running it on the meta device."""

import operator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, compress
from typing import Any

import torch

from snugfit._graph.elementwise import elementwise_strides, is_iterated
from snugfit._graph.layouts import KEEPS_ELEMENTS, OUTPUT_LAYOUTS, attention_backend
from snugfit._graph.result_shapes import result_shapes
from snugfit._hardware.devices import CPU, META, concrete_device
from snugfit._hardware.settings import Settings
from snugfit._operators.lazy_views import LazyBits, lazy_bits
from snugfit._operators.values import OpCall, TensorMetadata, has_strides, instances, operators, substitute
from snugfit._ranks.collectives import is_collective
from snugfit._sizes.arithmetic import strides_like
from snugfit._sizes.symbols import followed, from_torch, in_numbers, sizes_in, symbolic_kernels, to_torch
from snugfit._torch_private import plain_dispatch, storage_id


class MixedDevices(RuntimeError):
    """An operator was given tensors from several devices."""


@dataclass(frozen=True, slots=True)
class Inferred:
    """`output` is the result with metadata for tensors. The other fields have an entry for each of them."""

    output: Any
    aliases: tuple[int | None, ...]
    """The input whose storage the tensor shares, or None for a new storage."""
    storage_bytes: tuple[int, ...]
    returns_input: bool
    """The result is the first input itself, as from `x.to(x.dtype)`."""
    lazy_bits: tuple[LazyBits, ...]


def infer(call: OpCall) -> Inferred:
    if (symbols := followed()) is not None and sizes_in(call):
        if call not in symbols.memo:
            symbols.memo[call] = _with_symbols(call, infer(in_numbers(call)))
        return symbols.memo[call]  # type: ignore[no-any-return]
    backend = (
        attention_backend(call) if call.op is torch.ops.aten.scaled_dot_product_attention.default else None
    )
    # Reading all the settings takes 7 µs, and only a kernel's choice of layout depends on the rest of them.
    settings = Settings.now() if call.op in OUTPUT_LAYOUTS else torch.get_default_dtype()
    return _infer(call, settings, backend)


@lru_cache(maxsize=1 << 14)
def _infer(call: OpCall, settings: Settings | torch.dtype, backend: str | None) -> Inferred:
    """The settings are arguments so that the cache tells them apart."""
    device = output_device(call)
    with plain_dispatch():
        args, kwargs = meta_arguments(call)
        inputs = list(instances((args, kwargs), torch.Tensor))
        result = _ON_META.get(call.op, call.op)(*args, **kwargs)
        owners = {storage_id(tensor): at for at, tensor in reversed(list(enumerate(inputs)))}
        tensors = list(instances(result, torch.Tensor))
        if any(tensor.layout is not torch.strided for tensor in tensors):
            raise NotImplementedError(f"{call.op} returns a tensor that is not strided")
        found = [owners.get(storage_id(tensor)) for tensor in tensors]
        # On the meta device, a move to another device looks like no move.
        aliases = tuple(None if at is None or call.inputs[at].device != device else at for at in found)
        output = substitute(result, torch.Tensor, lambda t: TensorMetadata.of(t)._replace(device=device))
        sizes = tuple(tensor.untyped_storage().nbytes() for tensor in tensors)
        bits = tuple(map(lazy_bits, tensors))
    if call.op in KEEPS_ELEMENTS:
        elements = torch.broadcast_shapes(*(each.shape for each in call.inputs)).numel()
        sizes = (max(elements * output.dtype.itemsize, *sizes),)
    if call.op is _aten.log_sigmoid_forward.default and device.type == "cuda":
        sizes = (sizes[0], 0)  # Only the CPU's kernel fills the second result.
    if call.op in OUTPUT_LAYOUTS:
        laid_out = OUTPUT_LAYOUTS[call.op](call, output)
        if not isinstance(
            output, TensorMetadata
        ):  # A meta kernel may return a result that was not asked for.
            kept = [new is not None for old, new in zip(output, laid_out, strict=True) if old is not None]
            aliases, sizes = tuple(compress(aliases, kept)), tuple(compress(sizes, kept))
            bits = tuple(compress(bits, kept))
        output = laid_out
    elif is_iterated(call.op) and call.inputs and aliases == (None,) and output.numel:
        output = output._replace(stride=elementwise_strides(call, output.shape))
    return Inferred(output, aliases, sizes, bool(inputs) and result is inputs[0] and aliases == (0,), bits)


def results_of(call: OpCall) -> list[TensorMetadata]:
    """The tensors that a call returns. Unlike a meta tensor of a plugin's own, it keeps symbolic sizes."""
    return list(instances(infer(call).output, TensorMetadata))


def _with_symbols(call: OpCall, found: Inferred) -> Inferred:
    """`found` is for the present values. Where a kernel takes no symbols, the call's sizes are pinned."""
    known = list(instances(found.output, TensorMetadata))
    try:
        if known and set(found.aliases) == {None} and (shapes := result_shapes(call, known)):
            layouts = [(shape, None) for shape in shapes]
        else:
            layouts = _layouts_on_meta(call, found.output)
        made = iter([_like(*each) for each in zip(known, layouts, found.aliases, strict=True)])
        if known or found.output is None or isinstance(found.output, bool):
            return replace(found, output=substitute(found.output, TensorMetadata, lambda _: next(made)))
    except (RuntimeError, TypeError, ValueError):
        pass
    for size in sizes_in(call):
        float(size)
    return found


def _layouts_on_meta(call: OpCall, output: Any) -> list[Any]:
    with plain_dispatch(), symbolic_kernels():
        args, kwargs = meta_arguments(call)
        result = _ON_META.get(call.op, call.op)(*args, **kwargs)
    if isinstance(result, torch.Tensor) or not isinstance(result, list | tuple):
        result, output = [result], [output]
    from_torch(result)  # A truth becomes a condition.
    tensors = (each for each, old in zip(result, output, strict=True) if isinstance(old, TensorMetadata))
    return [from_torch((tuple(each.shape), each.stride())) for each in tensors]


def _like(known: TensorMetadata, layout: Any, alias: int | None) -> TensorMetadata:
    """A new tensor is laid out as `known` is, which is the real kernel's way."""
    # Lengths 0 and 1 broadcast and are laid out otherwise, so one that is so now must stay so.
    shape = tuple(size if size > 1 else int(size) for size in layout[0])
    stride = strides_like(known, shape) if alias is None else None
    stride = layout[1] if stride is None else stride
    if stride is None or in_numbers(shape) != known.shape or not has_strides(known, in_numbers(stride)):
        raise ValueError("the kernel for symbols gives another result")

    def symbolic(own: int, real: int) -> int:
        """Kernels differ in the stride of an axis of length 1. As a number it would pin a size later."""
        others = chain([own], stride, map(operator.mul, stride, shape))
        return next((each for each in others if in_numbers(each) == real), real)

    return known._replace(shape=shape, stride=tuple(map(symbolic, stride, known.stride)))


def meta_arguments(call: OpCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def convert(value: TensorMetadata | torch.device | torch.Generator) -> object:
        if isinstance(value, TensorMetadata):
            return torch.empty_strided(value.shape, value.stride, dtype=value.dtype, device=META)
        return META if isinstance(value, torch.device) else None

    kinds = (TensorMetadata, torch.device, torch.Generator)
    args, kwargs = substitute(to_torch((call.args, call.kwargs)), kinds, convert)
    if any(argument.name == "device" and argument.kwarg_only for argument in call.op._schema.arguments):
        kwargs.update(device=META)
    kwargs.pop("pin_memory", None)
    return args, kwargs


def output_device(call: OpCall) -> torch.device:
    for asked in instances((call.args, call.kwargs), torch.device):
        return concrete_device(asked)
    if not call.inputs:
        return CPU
    if call.op in _FOLLOWS_FIRST_INPUT or is_collective(call.op):
        return call.inputs[0].device
    # A scalar on the CPU mixes with any device.
    devices = {tensor.device for tensor in call.inputs if tensor.shape or tensor.device != CPU}
    if len(devices) > 1:
        raise MixedDevices(f"{call.op} got tensors on {' and '.join(sorted(map(str, devices)))}")
    return devices.pop() if devices else CPU


def _grouped_product(left: torch.Tensor, right: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The meta kernel takes only what the fast CUDA kernel does; the real one falls back for the rest."""
    if left.ndim == 2 and kwargs.get("out_dtype") is None and len(args) < 3:
        aligned, rows, columns = 16 // left.element_size(), left.shape[0], right.shape[-1]
        pitch = -(-columns // aligned) * aligned
        if right.ndim == 3:
            return left.new_empty_strided((rows, columns), (pitch, 1))
        if right.ndim == 2 and args and args[0] is not None:
            return left.new_empty_strided((len(args[0]), rows, columns), (rows * pitch, pitch, 1))
    return _aten._grouped_mm.default(left, right, *args, **kwargs)  # type: ignore[no-any-return]


def _scatter_into_copy(op: Any, base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The real kernel makes an expanded base dense. In torch 2.11 the meta kernel keeps its strides."""
    is_expanded = any(size > 1 and not step for size, step in zip(base.shape, base.stride(), strict=True))
    return op(base.clone() if is_expanded else base, *args, **kwargs)


def _embedding(weight: torch.Tensor, indices: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """In torch 2.11 the meta kernel takes indices of any dtype."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"An embedding's 'indices' must be int32 or int64, not {indices.dtype}")
    return _aten.embedding.default(weight, indices, *args, **kwargs)


def _widening_sum(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype, **kwargs: Any
) -> Any:
    """Torch 2.11 has no meta kernel for `addmm` with an `out_dtype`."""
    result = _aten.mm.dtype(left, right, dtype).add_(total)
    return kwargs["out"].copy_(result) if "out" in kwargs else result


_aten = torch.ops.aten
COPIES_STORAGE = operators("slice_scatter.default select_scatter.default diagonal_scatter.default")
"""These copy all of the storage that their first argument lies in."""
_ON_META: dict[Any, Any] = {op: partial(_scatter_into_copy, op) for op in COPIES_STORAGE}
_ON_META |= {_aten._grouped_mm.default: _grouped_product, _aten.embedding.default: _embedding}
_ON_META |= dict.fromkeys((_aten.addmm.dtype, _aten.addmm.dtype_out), _widening_sum)
_FOLLOWS_FIRST_INPUT = operators(
    "copy_.default copy.default index.Tensor index_put.default index_put_.default"
)
