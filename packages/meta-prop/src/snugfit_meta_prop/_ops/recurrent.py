"""Recurrent layers. They stay whole, and autograd takes their derivatives."""

import torch

from snugfit.plugin import OpCall
from snugfit_meta_prop._tables.costs import TEMPORARIES, Outputs, Perhaps, copies, perhaps, wide_itemsize
from snugfit_meta_prop._tables.operators import entry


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
