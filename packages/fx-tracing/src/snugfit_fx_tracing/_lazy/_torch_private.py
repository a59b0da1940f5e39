"""Every use of torch's private interfaces in lazy initialisation."""

import ctypes
import importlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_C: Any = torch._C
GET_DATA, SET_DATA = _C.TensorBase.data.__get__, _C.TensorBase.data.__set__
GET_IS_META = _C.TensorBase.is_meta.__get__
without_torch_function = _C.DisableTorchFunction
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"
"""What `nn.init.trunc_normal_` looks up in its module on each call, however it was itself imported."""


def instances(tree: Any, cls: type) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, cls)]


def substitute(tree: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    return tree_map_only(cls, function, tree)


@contextmanager
def unobserved() -> Iterator[None]:
    """Operators run as they do in a fresh process with gradients off, whatever surrounds the caller."""
    with (
        _C.DisableTorchFunction(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        _C._DisableAutocast(),
    ):
        yield


def is_meta(tensor: torch.Tensor) -> bool:
    """The truth, even while a recorder says otherwise."""
    with _C.DisableTorchFunction():
        return bool(GET_IS_META(tensor))


def has_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def meta_storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Of a dense tensor on the meta device. Torch keeps this object, and its attributes, with the storage."""
    with _C.DisableTorchFunction():
        if GET_IS_META(tensor) and not has_dispatch(tensor) and _C._has_storage(tensor):
            return tensor.untyped_storage()
    return None


def version(tensor: torch.Tensor) -> int:
    with _C.DisableTorchFunction():
        return 0 if tensor.is_inference() else int(tensor._version)


def clear_version(tensor: torch.Tensor) -> None:
    if version(tensor):
        _C._autograd._unsafe_set_version_counter((tensor,), (0,))


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """Shares the version counter of a meta tensor, and does not keep its storage alive."""
    with unobserved():
        probe = tensor.detach()
        SET_DATA(probe, torch.empty(0, dtype=tensor.dtype, device="meta"))
    return probe


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller keeps alive."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def negated(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


@cache
def argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@cache
def positional_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments if not argument.kwarg_only)


@cache
def written_arguments(op: Any) -> dict[str, bool]:
    """For each argument that the schema says is written, whether it is an `out=`."""
    return {each.name: each.is_out for each in op._schema.arguments if each.is_write}


def seeded_generator(seed: int) -> torch.Generator:
    """`manual_seed` keeps 32 bits, so 10,000 tensors would hold two equal ones once in 86 builds."""
    generator = torch.Generator().manual_seed(seed)
    state, words = generator.get_state(), bytearray(random.Random(seed).randbytes(8 * 623))
    # A 24-byte header, then the Mersenne Twister's 624 words in 8 bytes each. The first stays.
    state[32 : 32 + len(words)] = torch.frombuffer(words, dtype=torch.uint8)
    return generator.set_state(state)


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives `tensor` the data of `value`. Its identity, class, attributes and hooks stay."""
    value.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    # `swap_tensors` refuses a tensor with a view or a weak reference, such as an LSTM's weight.
    _C._swap_tensor_impl(tensor, value)
    for name, table in hooks.items():
        if table:
            setattr(tensor, name, table)
    if has_dispatch(tensor):
        for name in ("_local_tensor", "_spec"):
            setattr(tensor, name, getattr(value, name))


def local_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """Of a DTensor. Its module is slow to import, and none can exist until it has been."""
    cls = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return tensor._local_tensor if isinstance(tensor, cls) else None


def fully_sharded_storages(model: torch.nn.Module) -> set[int]:
    """The `id` of each storage that `fully_shard` made for a shard. A conversion makes another."""
    found = set()
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            shards = (each._sharded_param_data for group in groups if group for each in group.fsdp_params)
            found |= {id(shard.untyped_storage()) for shard in shards}
    return found


def import_dynamo() -> None:
    """On import it copies `Tensor`'s attributes for good, so it must not first meet them patched."""
    importlib.import_module("torch._dynamo")


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers of `module` itself, ties included."""
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set
