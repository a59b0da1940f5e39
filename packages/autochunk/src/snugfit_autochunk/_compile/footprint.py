"""The memory and time of code that Inductor wrote, found by running its wrapper on stand-ins.

Inductor fuses, reorders and reuses buffers, so the graph's own analysis does not hold for it.
"""

from __future__ import annotations

import ast
import builtins
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from snugfit.internal.devices import CPU
from snugfit.internal.layouts import span_bytes
from snugfit.internal.operators import infer, instances, substitute
from snugfit.plugin import Cost, GraphFacts, OpCall, TensorMetadata

aten = torch.ops.aten
_KERNELS = ("triton_", "cpp_fused", "cpp_CppMicroGemm")
_NO_MEMORY = ("assert_", "get_raw_stream")
_SAME_TENSOR = ("copy_if_misaligned", "copy_misaligned")


def footprint(source: str, inputs: Sequence[TensorMetadata | int], facts: GraphFacts) -> tuple[int, float]:
    """The peak, outputs included, and the seconds. Raises if the wrapper does anything not known here."""
    run = _Run(facts)
    names, (code, count) = _Names(run), _call_in(source)
    exec(code, names)
    buffers = [each if isinstance(each, int) else _Buffer(run, each, None) for each in inputs]
    names["call"](*[None] * (count - 1), buffers)
    return run.peak, run.seconds


@lru_cache(maxsize=256)
def _call_in(source: str) -> tuple[CodeType, int]:
    """What defines the wrapper's `call`, and the number of its parameters."""
    call = next(n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef) and n.name == "call")
    return compile(ast.Module([call], []), "<inductor wrapper>", "exec"), len(call.args.args)


class _Memory:
    def __init__(self, run: _Run, size: int) -> None:
        self._run, self._size = run, size
        run.live += size
        run.peak = max(run.peak, run.live)

    def __del__(self) -> None:
        self._run.live -= self._size


class _Buffer:
    """A reduction over both axes leaves partial sums, which the wrapper adds up with these methods."""

    def __init__(self, run: _Run, value: TensorMetadata, memory: _Memory | None) -> None:
        self.run, self.value, self.memory = run, value, memory

    def copy_(self, source: _Buffer, non_blocking: bool = False) -> None:
        """A copy between devices, which allocates nothing."""

    def __getitem__(self, part: slice) -> Any:
        return self.run.operator(aten.slice.Tensor, self, 0, part.start, part.stop)

    def view(self, *shape: Any) -> Any:
        return self.run.operator(aten.view, self, list(instances(shape, int)))

    def size(self) -> tuple[int, ...]:
        return self.value.shape

    def stride(self) -> tuple[int, ...]:
        return self.value.stride

    def zero_(self) -> None: ...

    def sum(self, dim: int, keepdim: bool = False) -> Any:
        return self.run.operator(aten.sum.dim_IntList, self, [dim], keepdim)

    def to(self, dtype: torch.dtype) -> Any:
        return self if dtype == self.value.dtype else self.run.operator(aten._to_copy, self, dtype=dtype)


class _Run:
    def __init__(self, facts: GraphFacts) -> None:
        self.facts, self.live, self.peak, self.seconds = facts, 0, 0, 0.0

    def allocate(self, value: TensorMetadata, size: int | None = None) -> _Buffer:
        size = span_bytes(value) if size is None else size
        return _Buffer(
            self, value, _Memory(self, self.facts.rounded(size) if value.device == self.facts.device else 0)
        )

    def spend(self, cost: Cost) -> None:
        self.peak = max(self.peak, self.live + cost.temporary_bytes)
        self.seconds += cost.seconds

    def kernel(self, *args: Any, **kwargs: Any) -> None:
        """A fused kernel takes as long as copying what it touches. One in place has a single buffer."""
        buffers = [each.value for each in args if isinstance(each, _Buffer)]
        sizes = [min(each.nbytes, span_bytes(each)) for each in buffers]
        touched = max(sum(sizes), 2 * max(sizes, default=0))
        half = TensorMetadata((touched // 8,), (1,), torch.float32, self.facts.device)
        self.seconds += _FUSED_SLOWDOWN * self.facts.price(OpCall(aten.clone.default, (half,))).seconds

    def operator(self, op: Any, *args: Any, out: _Buffer | None = None, **kwargs: Any) -> Any:
        given = list(instances((args, kwargs), _Buffer))
        call = OpCall(
            getattr(op, "default", op), *substitute((args, kwargs), _Buffer, lambda each: each.value)
        )
        found, result = infer(call), out
        if out is None:
            made = iter(zip(found.aliases, found.storage_bytes, strict=True))

            def buffer(value: TensorMetadata) -> _Buffer:
                alias, size = next(made)
                return (
                    self.allocate(value, size) if alias is None else _Buffer(self, value, given[alias].memory)
                )

            result = substitute(found.output, TensorMetadata, buffer)
        self.spend(self.facts.price(_as_attention(call) if call.op in _ATTENTIONS else call))
        return result


_ATTENTIONS = {
    getattr(aten, f"_scaled_dot_product_{backend}").default
    for backend in ("cudnn_attention", "efficient_attention", "flash_attention")
}


def _as_attention(call: OpCall) -> OpCall:
    """Inductor calls a backend by its name. The tables know the call that chose it."""
    named = call.named()
    query, key, value = named["query"], named["key"], named["value"]
    operands = query, key, value, named.get("attn_bias"), named["dropout_p"], named["is_causal"]
    is_grouped = query.shape[-3] != key.shape[-3]
    return OpCall(aten.scaled_dot_product_attention.default, operands, {"enable_gqa": is_grouped})


# Against a plain copy of the same bytes. Fused kernels often reduce, broadcast or transpose.
_FUSED_SLOWDOWN = 1.25


class _Operators:
    """`torch.ops`, or a part of it, whose operators run on stand-ins."""

    def __init__(self, run: _Run, real: Any) -> None:
        self._run, self._real = run, real

    def __getattr__(self, name: str) -> _Operators:
        return _Operators(self._run, getattr(self._real, "addmm" if name == "bias_addmm" else name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.operator(self._real, *args, **kwargs)


class _Names(dict[str, Any]):
    def __init__(self, run: _Run) -> None:
        def empty(device: torch.device) -> Callable[..., _Buffer]:
            return lambda shape, stride, dtype: run.allocate(TensorMetadata(shape, stride, dtype, device))

        def reinterpret(buffer: _Buffer, shape: Any, stride: Any, offset: int = 0) -> _Buffer:
            return _Buffer(run, buffer.value._replace(shape=shape, stride=stride), buffer.memory)

        cuda = SimpleNamespace(_DeviceGuard=lambda _: nullcontext(), set_device=lambda _: None)
        dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
        operators = _Operators(run, aten)
        super().__init__(
            torch=SimpleNamespace(**dtypes, cuda=cuda, ops=_Operators(run, torch.ops)),
            aten=operators,
            extern_kernels=operators,
            empty_strided_cpu=empty(CPU),
            empty_strided_cpu_pinned=empty(CPU),
            empty_strided_cuda=empty(run.facts.device),
            reinterpret_tensor=reinterpret,
            device=torch.device,
            math=math,
            inf=torch.inf,
            nan=torch.nan,
        )
        self._run = run

    def __missing__(self, name: str) -> Any:
        if name.startswith(_KERNELS):
            return _Kernel(self._run)
        if name.startswith(_NO_MEMORY):
            return lambda *args, **kwargs: None
        if name in _SAME_TENSOR:
            return lambda buffer: buffer
        if not hasattr(builtins, name):
            raise NotImplementedError(f"Inductor's code uses {name}, whose memory is not known")
        return getattr(builtins, name)


class _Kernel:
    def __init__(self, run: _Run) -> None:
        self.run = run.kernel

    def __call__(self, *args: Any) -> None:
        self.run(*args)
