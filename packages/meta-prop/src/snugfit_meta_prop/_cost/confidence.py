"""How far each operator's price can be trusted, as `tests/test_operator_sweep.py` measures it."""

from __future__ import annotations

from snugfit.plugin import OpCall
from snugfit_meta_prop._operators import operators

# A library picks one of several kernels for these, and the price is that of the hungriest.
_LIBRARY_WORKSPACES = set(operators("lstm.input gru.input rnn_tanh.input rnn_relu.input"))


def has_library_workspace(call: OpCall) -> bool:
    return call.op in _LIBRARY_WORKSPACES
