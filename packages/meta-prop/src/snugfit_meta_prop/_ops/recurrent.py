"""Recurrent layers. Autograd takes their derivatives: of the whole, or again for each piece of a batch."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from snugfit.internal.operators import Emit, instances
from snugfit.plugin import Along, Axis, OpCall, Part, TensorMetadata
from snugfit_kernels.internal import RECURRENT_GRADIENTS
from snugfit_meta_prop._derivatives.spellings import spread
from snugfit_meta_prop._tables.axes import again, rule, summed
from snugfit_meta_prop._tables.costs import (
    FLOPS,
    TEMPORARIES,
    Outputs,
    Perhaps,
    copies,
    perhaps,
    wide_itemsize,
)
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

_LAYERS = "lstm.input gru.input rnn_tanh.input rnn_relu.input"


@rule(_LAYERS)
def _batch_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """With the batch first, it would lie elsewhere in the result than in the last states."""

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """cuDNN takes no first state with gaps."""
        dense = partial(emit, torch.ops.aten.contiguous.default)
        is_one = isinstance(call["hx"], TensorMetadata)
        return again(emit, call.op, named, hx=dense(named["hx"]) if is_one else list(map(dense, named["hx"])))

    if not call["batch_first"]:
        count = 1 + len(list(instances(call["hx"], TensorMetadata)))
        yield Axis(output.shape[1], [*[Along(1)] * count, *[None] * len(call["params"])], Along(1), apply)


@entry(TEMPORARIES, _LAYERS)
def _recurrent_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """A layer's gates for every step, its input and its steps' outputs, and the weights repacked."""
    if outputs[0].device.type == "cuda":
        return [Perhaps(_by_cudnn(call, outputs[0], call["num_layers"], call["train"]))]
    steps = 24 if call.op is torch.ops.aten.lstm.input else 8
    whole = outputs[0].numel * wide_itemsize(outputs[0])
    return [Perhaps(steps * whole + 2 * sum(tensor.nbytes for tensor in call.inputs) + (1 << 20))]


def _by_cudnn(call: OpCall, output: TensorMetadata, layers: int, trains: bool) -> int:
    """If it `trains`, with the backward pass. It bounded each of 1,155 random layers on an H200 (torch 2.11),
    by a median of 2.4 to 2.8 times."""
    source, size, state = call["input"], wide_itemsize(output), next(instances(call["hx"], TensorMetadata))
    positions = math.prod(source.shape[:2])
    activations = (
        output.numel * (8 + 8 * layers * trains) + source.numel * (1 + 6 * trains) + 20 * state.numel
    )
    weights = 3 * sum(each.nbytes for each in call["params"])
    return int(activations * size + weights + positions * (1200 + 400 * state.shape[0]) + (72 << 20))


@derivative(_LAYERS)
def _in_pieces(site: Site) -> Linearised | None:
    emit, named = site.emit, site.named
    if site.form is not Form.DIVIDED or named["batch_first"] or (named["dropout"] and named["train"]):
        return None
    results, states = site.forward(), list(instances(named["hx"], fx.Node))
    settings = (
        site.call.op.overloadpacket.__name__,
        named["has_biases"],
        named["num_layers"],
        named["bidirectional"],
    )

    def pull_back(cotangents: Gradients) -> Gradients:
        given = [each or spread(emit, emit.value(x), 0) for each, x in zip(cotangents, results, strict=True)]
        found: list[fx.Node | None] = []
        for of_weights, flags in enumerate((site.wanted[: len(results)], site.wanted[len(results) :])):
            operands = named["input"], states, named["params"], given, bool(of_weights)
            made: Any = emit(RECURRENT_GRADIENTS, *operands, *settings) if any(flags) else flags
            found += [each if flag else None for each, flag in zip(made, flags, strict=True)]
        return found

    return Linearised(results, pull_back)


@rule([RECURRENT_GRADIENTS])
def _gradients_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    size, own = call["input"].shape[1], [Along(1)] * len(call["cotangents"])
    inputs = [*own, *[None] * len(call["params"]), *own]
    yield summed(call, size, inputs) if call["of_weights"] else Axis(size, inputs, Along(1))


@entry(TEMPORARIES, [RECURRENT_GRADIENTS])
def _gradients_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Each layer saves about what one takes as it runs, and its backward pass takes two more."""
    copied = perhaps(each.nbytes for each in (*call.inputs, *outputs))
    if outputs[0].device.type == "cuda":
        return [Perhaps(_by_cudnn(call, call["cotangents"][0], call["layers"], True)), *copied]
    op = getattr(torch.ops.aten, call["kind"]).input
    forward = OpCall(op, (call["input"], call["hx"], call["params"]))
    (one,) = _recurrent_temporaries(forward, call["cotangents"])
    return [Perhaps(one * (call["layers"] + 2)), *copied]


@entry(FLOPS, [RECURRENT_GRADIENTS])
def _gradients_flops(call: OpCall, output: TensorMetadata) -> int:
    return int(6 * math.prod(call["input"].shape[:2]) * sum(each.numel for each in call["params"]))


@entry(TEMPORARIES, "lstm_cell.default gru_cell.default")
def _cell_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """CUDA's has a fused kernel, which takes the gates of both products and keeps its own for a backward."""
    gates = 12 if call.op is torch.ops.aten.lstm_cell.default else 11
    sizes = [gates * outputs[0].nbytes, *perhaps(copies(call.inputs))]
    return sizes if outputs[0].device.type == "cuda" else None
