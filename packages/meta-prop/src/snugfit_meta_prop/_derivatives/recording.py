"""Runs a call and its backward pass on the meta device, and writes down what ran as pure operators."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from snugfit.internal.calls import DispatchMode, storage_id
from snugfit.internal.devices import META, Settings
from snugfit.internal.effects import is_foreign, is_random, sibling, written_arguments
from snugfit.internal.graphs import Emitter, NodeInfo
from snugfit.internal.operators import (
    apart,
    instances,
    meta_arguments,
    named_arguments,
    operators,
    output_device,
    substitute,
)
from snugfit.internal.sizes import from_torch, symbolic_kernels, to_torch
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._derivatives.spellings import SPELLINGS

Cotangents = tuple[TensorMetadata | None, ...]

# What these give depends on where a tensor lies in its storage, which a plan is free to change.
_READS_STORAGE = set(operators("as_strided as_strided_copy as_strided_scatter resize resize_as set"))
# A formula with more nodes than this, and so many for each of the forward's, goes index by index.
_LONGEST, _LONGEST_FOR_EACH = 256, 16


@dataclass(frozen=True)
class Recording:
    """Nodes of a graph of its own. Recordings of one call have forward steps that correspond."""

    inputs: Sequence[fx.Node]
    forward: Sequence[fx.Node]
    results: Sequence[fx.Node]
    cotangent_inputs: Sequence[fx.Node | None]
    backward: Sequence[fx.Node]
    gradients: Sequence[fx.Node | None]
    freed_after: Mapping[fx.Node, fx.Node]
    """A formula holds its intermediate values until it ends, which may be after their last use."""


def recorded(call: OpCall, wanted: tuple[bool, ...], cotangents: Cotangents | None) -> Recording | None:
    """With no `cotangents`, each differentiable result has one that is laid out like itself."""
    return _recorded(call, wanted, cotangents, Settings.now())


@lru_cache(maxsize=1 << 12)
def _recorded(
    call: OpCall, wanted: tuple[bool, ...], cotangents: Cotangents | None, settings: Settings
) -> Recording | None:
    return apart(lambda: _Recorder(output_device(call)).run(call, wanted, cotangents))


@lru_cache(maxsize=1 << 12)
def need_gradients(call: OpCall, wanted: tuple[bool, ...]) -> tuple[list[bool], list[bool]] | None:
    """After the call: which of its tensors require a gradient, and which of its results. None if unknown."""

    def run() -> tuple[list[bool], list[bool]]:
        arguments, flags = meta_arguments(call), iter(wanted)
        args, kwargs = substitute(arguments, torch.Tensor, lambda t: t.requires_grad_(next(flags)).clone())
        results = instances(call.op(*args, **kwargs), torch.Tensor)
        tensors = instances((args, kwargs), torch.Tensor)
        return [each.requires_grad for each in tensors], [each.requires_grad for each in results]

    return apart(run)


def _place(tensor: torch.Tensor) -> Hashable:
    """Tensors with the same place have the same values, whichever object autograd hands back."""
    return (
        *from_torch((tensor.storage_offset(), TensorMetadata.of(tensor))),
        tensor.is_conj(),
        tensor.is_neg(),
    )


def _on_meta(value: TensorMetadata) -> torch.Tensor:
    return torch.empty_strided(*to_torch(value[:2]), dtype=value.dtype, device=META)


class _Recorder:
    """Raises wherever the operators written down might not do what the real call does."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._emit = device, Emitter(fx.Graph())
        self._views: dict[int, dict[Hashable, fx.Node]] = {}
        self._freed: list[tuple[fx.Node, fx.Node]] = []
        self._read_only: set[int] = set()
        self._reserved: list[StorageWeakRef] = []
        """These keep a dead storage's id from being given to another."""
        self._most_nodes = math.inf

    def run(self, call: OpCall, wanted: tuple[bool, ...], cotangents: Cotangents | None) -> Recording:
        args, kwargs = meta_arguments(call)
        tensors = list(instances((args, kwargs), torch.Tensor))
        inputs = [self._given(*pair) for pair in zip(tensors, call.inputs, strict=True)]
        leaves = [tensor.requires_grad_() for tensor, want in zip(tensors, wanted, strict=True) if want]
        returned, forward = self._steps(lambda: call.op(*args, **kwargs))
        outputs: Any = list(instances(returned, torch.Tensor))
        results = [self._node(each) for each in outputs]
        if cotangents is None:
            cotangents = tuple(self._emit.value(each) for each in results)
        roots, given, cotangent_inputs = [], [], list[fx.Node | None]()
        for output, value in zip(outputs, cotangents, strict=True):
            if value is None or not output.requires_grad:
                cotangent_inputs.append(None)
                continue
            roots.append(output)
            given.append(_on_meta(value))
            cotangent_inputs.append(self._given(given[-1], value))
        # Autograd frees a saved result with its formula, unless the caller holds it.
        returned = outputs = output = None
        self._most_nodes = _LONGEST + _LONGEST_FOR_EACH * len(self._emit.graph.nodes)
        found, backward = self._steps(
            lambda: torch.autograd.grad(roots, leaves, given, allow_unused=True) if roots else ()
        )
        supply = (None if each is None else self._node(each) for each in found)
        gradients = [next(supply, None) if want else None for want in wanted]
        return Recording(inputs, forward, results, cotangent_inputs, backward, gradients, dict(self._freed))

    def _steps(self, function: Callable[[], Any]) -> tuple[Any, list[fx.Node]]:
        before = len(self._emit.graph.nodes)
        with DispatchMode(self._step):
            result = function()
        return result, list(self._emit.graph.nodes)[before:]

    def _given(self, tensor: torch.Tensor, value: TensorMetadata) -> fx.Node:
        node = self._emit.graph.placeholder("given")
        NodeInfo(node).tensor_meta = value
        self._read_only.add(storage_id(tensor))
        return self._bind(tensor, node)

    def _bind(self, tensor: torch.Tensor, node: fx.Node) -> fx.Node:
        value = self._emit.value(node)
        if (value.shape, value.dtype) != (from_torch(tuple(tensor.shape)), tensor.dtype):
            raise NotImplementedError(f"{node.target} gives {value}")
        if (key := storage_id(tensor)) not in self._views:
            self._views[key] = {}
            self._reserved.append(StorageWeakRef(tensor.untyped_storage()))
            weakref.finalize(tensor.untyped_storage(), self._forget, key)
        return self._views[key].setdefault(_place(tensor), node)

    def _forget(self, key: int) -> None:
        last = next(iter(reversed(self._emit.graph.nodes)))
        self._freed += [(node, last) for node in self._views.pop(key).values()]

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if tensor.device != META and not tensor.ndim and storage_id(tensor) not in self._views:
            options = {"dtype": tensor.dtype, "device": tensor.device}
            return self._emit.one(torch.ops.aten.full.default, [], tensor.item(), **options)
        return self._views[storage_id(tensor)][_place(tensor)]

    def _real(self, value: torch.Tensor | torch.device) -> fx.Node | torch.device:
        if isinstance(value, torch.device):
            return self._device if value == META else value
        return self._node(value)

    def _step(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_foreign(op) or op in _READS_STORAGE or len(self._emit.graph.nodes) > self._most_nodes:
            raise NotImplementedError(op)
        given = substitute(from_torch((tuple(args), kwargs)), (torch.Tensor, torch.device), self._real)
        if "device" in named_arguments(op, args, kwargs):
            kwargs = {**kwargs, "device": META}
        elif is_random(op, args, kwargs) and any(t.device != META for t in instances(args, torch.Tensor)):
            raise NotImplementedError(op)
        written = written_arguments(op, args, kwargs)
        with symbolic_kernels():
            result = op(*args, **kwargs)
        if written:
            self._write(op, given, written, result)
            return result
        if isinstance(result, bool):
            return result
        nodes = instances(self._spell(op, given, result), fx.Node)
        known = {storage_id(tensor) for tensor in instances((args, kwargs), torch.Tensor)}

        def bound(tensor: torch.Tensor) -> torch.Tensor:
            """Later steps choose whether to copy by these strides, so they must be the real kernel's."""
            node = next(nodes)
            if not op.is_view and (storage_id(tensor) not in known or self._emit.value(node).shape == ()):
                tensor = _on_meta(self._emit.value(node)._replace(dtype=tensor.dtype))
            self._bind(tensor, node)
            return tensor

        return substitute(result, torch.Tensor, bound)

    def _spell(self, op: Any, given: Any, result: Any) -> Any:
        if result is None:
            raise NotImplementedError(f"{op} is called for its effect")
        if op not in SPELLINGS:
            return self._emit(op, *given[0], **given[1])
        named = named_arguments(op, *given)
        device: Any = named.get("device") or (
            self._emit.value(named["self"]).device if "self" in named else None
        )
        output = substitute(result, torch.Tensor, lambda t: TensorMetadata.of(t)._replace(device=device))
        return SPELLINGS[op](self._emit, named, from_torch(output))

    def _write(self, op: Any, given: Any, written: list[Any], result: Any) -> None:
        """Other views of the storage are forgotten, so that a later read of one raises."""
        pure = sibling(op, op.overloadpacket.__name__.removesuffix("_"))
        if pure is None or pure is op or len(written) > 1 or written[0] is not result:
            raise NotImplementedError(op)
        if torch.Tag.inplace_view in op.tags:
            if pure not in SPELLINGS:
                raise NotImplementedError(op)
        else:
            reordered = is_random(op, *given) and not result.is_contiguous()
            if reordered or storage_id(result) in self._read_only:
                raise NotImplementedError(op)
            self._views[storage_id(result)].clear()
        self._bind(result, self._emit.cast(self._spell(pure, given, result), result.dtype))
