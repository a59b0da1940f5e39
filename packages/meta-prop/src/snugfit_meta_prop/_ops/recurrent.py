"""Recurrent layers. Autograd takes their derivatives."""

from collections.abc import Iterator

import torch

from snugfit.internal.operators import instances
from snugfit.plugin import Along, Axis, OpCall, TensorMetadata
from snugfit_meta_prop._tables.axes import rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Outputs, Perhaps, copies, perhaps, wide_itemsize
from snugfit_meta_prop._tables.operators import entry


@rule("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def _batch_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """With the batch first, it would lie elsewhere in the result than in the last states."""
    if not call["batch_first"]:
        count = 1 + len(list(instances(call["hx"], TensorMetadata)))
        yield Axis(output.shape[1], [*[Along(1)] * count, *[None] * len(call["params"])], Along(1))


@entry(TEMPORARIES, "lstm.input gru.input rnn_tanh.input rnn_relu.input")
def _recurrent_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """A layer's gates for every step, its input and its steps' outputs, and the weights repacked."""
    scratch = 32 << 20 if outputs[0].device.type == "cuda" else 1 << 20
    steps = 24 if call.op is torch.ops.aten.lstm.input and outputs[0].device.type == "cpu" else 8
    whole = outputs[0].numel * wide_itemsize(outputs[0])
    return [Perhaps(steps * whole + 2 * sum(tensor.nbytes for tensor in call.inputs) + scratch)]


@entry(TEMPORARIES, "lstm_cell.default gru_cell.default")
def _cell_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    """CUDA's has a fused kernel, which takes the gates of both products and keeps its own for a backward."""
    gates = 12 if call.op is torch.ops.aten.lstm_cell.default else 11
    sizes = [gates * outputs[0].nbytes, *perhaps(copies(call.inputs))]
    return sizes if outputs[0].device.type == "cuda" else None
