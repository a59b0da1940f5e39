"""TRL's fused head as two operators, which run TRL's own code.

On a GPU that code launches Triton in a Python loop over the tokens, so a trace would hold for one count of
tokens alone. An operator's sizes may change.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from snugfit.plugin import Along, Axis, Cost, OpCall, Rates

# Of the numbers for each row that TRL keeps for its backward pass: it has six.
_MOST_KEPT = 8
# Those that it has at once while it works.
_WORKING_VECTORS = 24
_RESULTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_SETTINGS = (
    "float temperature, int chunk_size, float? softcap, float logit_scale, str outputs, int? vocab_size, "
    "ScalarType dtype"
)
_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor targets"


def _trl() -> Any:
    return sys.modules["trl.kernels.chunked_logprob"]


def launches_triton(device: torch.device) -> bool:
    return bool(_trl()._use_triton(device))


class _Context:
    """Stands in for autograd's."""

    saved_tensors: tuple[Any, ...]
    needs_input_grad: list[bool]

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        pass

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        pass


def _forward(operands: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Any, _Context, list[int]]:
    """TRL's results and context, and the places there of the tensors that it made and saved."""
    *scales, outputs, vocab_size, dtype = settings
    context, hidden = _Context(), operands[0]
    with torch.autocast(hidden.device.type, dtype, enabled=dtype != hidden.dtype):
        results = _trl().ChunkedLogProbFunction.forward(
            context, *operands, *scales, tuple(outputs.split()), None, None, vocab_size
        )
    saved = enumerate(context.saved_tensors)
    return results, context, [at for at, each in saved if all(each is not x for x in (None, *operands))]


def _head(*args: Any) -> tuple[Tensor, Tensor]:
    """For each row: TRL's results, and what it keeps."""
    results, context, made = _forward(args[:4], args[4:])
    found, kept = _new_results(*args)
    for column, each in enumerate(results[: len(_RESULTS)]):
        found[:, column] = 0 if each is None else each
    kept.zero_()
    for column, at in enumerate(made):
        kept[:, column] = context.saved_tensors[at]
    return found, kept


def _new_results(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = hidden.shape[0]
    return hidden.new_empty(rows, len(_RESULTS), dtype=torch.float32), hidden.new_empty(
        rows, _MOST_KEPT, dtype=torch.float32
    )


def _gradients(
    kept: Tensor, of_log_probs: Any, of_entropy: Any, wanted: list[bool], *args: Any
) -> list[Tensor]:
    """A forward pass over no rows shows how TRL lays its context out."""
    hidden, weight, bias, targets = args[:4]
    no_rows = hidden[:0], weight, bias, targets[:0]
    _, context, made = _forward(no_rows, args[4:])
    whole = {id(no_rows[0]): hidden, id(no_rows[3]): targets}
    saved = [whole.get(id(each), each) for each in context.saved_tensors]
    for column, at in enumerate(made):
        saved[at] = kept[:, column].contiguous()
    context.saved_tensors, context.needs_input_grad = tuple(saved), wanted
    found = _trl().ChunkedLogProbFunction.backward(context, of_log_probs, of_entropy, None, None, None, None)
    return [each for each in found if each is not None]


def _new_gradients(kept: Tensor, _: Any, __: Any, wanted: list[bool], *args: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, flag in zip(args, wanted, strict=False) if flag]


# Not `custom_op`, whose first call changes an attribute and so would cost a second trace.
_LIBRARY = torch.library.Library("snugfit_transformers", "FRAGMENT")
_COTANGENTS = "Tensor kept, Tensor? of_log_probs, Tensor? of_entropy, bool[] wanted"
for _schema, _run, _fake in (
    (f"trl_head({_OPERANDS}, {_SETTINGS}) -> (Tensor, Tensor)", _head, _new_results),
    (f"trl_head_gradients({_COTANGENTS}, {_OPERANDS}, {_SETTINGS}) -> Tensor[]", _gradients, _new_gradients),
):
    _LIBRARY.impl(_name := _LIBRARY.define(_schema), _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"snugfit_transformers::{_name}", _fake, lib=_LIBRARY)
_OURS = torch.ops.snugfit_transformers


@functools.cache
def by_operators(function: Any) -> type:
    class ByOperators(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            hidden, weight, bias, targets, *scales, outputs, support_ids, score_ids, vocab_size = args
            ctx.settings, kind = None, hidden.device.type
            if support_ids is not None or score_ids is not None or not launches_triton(hidden.device):
                return function.forward(ctx, *args)
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
            ctx.settings = (*scales, " ".join(outputs), vocab_size, dtype)
            found, kept = _OURS.trl_head(hidden, weight, bias, targets, *ctx.settings)
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(kept, hidden, weight, bias, targets)
            columns = [*(found[:, at].clone() for at in range(4)), found[:, 4] != 0]
            names = ("log_probs", *outputs)
            results = [each if name in names else None for name, each in zip(_RESULTS, columns, strict=True)]
            ctx.mark_non_differentiable(*(each for each in results[2:] if each is not None))
            return *results, None

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            if ctx.settings is None:
                return function.backward(ctx, *cotangents)
            (kept, *operands), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
            found = iter(_OURS.trl_head_gradients(kept, *cotangents[:2], wanted, *operands, *ctx.settings))
            return tuple(next(found) if flag else None for flag in ctx.needs_input_grad)

    return ByOperators


def axes(call: OpCall) -> list[Axis]:
    """The gradient of the weight is a sum over all rows, which TRL already takes in pieces."""
    is_forward = call.op is _OURS.trl_head.default
    if not is_forward and any(call["wanted"][1:]):
        return []
    whole = [call["weight"], call["bias"]]
    places = [None if any(each is x for x in whole) else Along(0) for each in call.inputs]
    return [Axis(call["hidden"].shape[0], places, Along(0))]


def cost(call: OpCall, rates: Rates) -> Cost:
    hidden, weight, dtype = call["hidden"], call["weight"], call["dtype"]
    (rows, width), classes = hidden.shape, call["vocab_size"] or weight.shape[0]
    height, columns = min(rows, _trl().TOKEN_CHUNK_SIZE), min(classes, call["chunk_size"])
    # A cast piece is alive until the next has been made.
    casts = 2 * width * (height * (hidden.dtype != dtype) + columns * (weight.dtype != dtype))
    temporary = (height * call["chunk_size"] + casts) * dtype.itemsize + _WORKING_VECTORS * (4 * rows + 512)
    wanted = [] if call.op is _OURS.trl_head.default else call["wanted"]
    summed = [each for each, flag in zip((hidden, weight, call["bias"]), wanted, strict=False) if flag]
    temporary += sum(4 * each.numel for each in summed if each.dtype != torch.float32)
    flops = 2 * rows * classes * width * (1 + sum(wanted[:2]))
    computing = flops / (rates.half_flops if dtype.itemsize < 4 else rates.fp32_flops)
    moved = 2 * rows * classes * dtype.itemsize * (1 + len(summed))
    seconds = rates.kernel_seconds(computing + moved / rates.bytes_per_second)
    return Cost(flops, temporary, seconds, is_monotonic=True)
