"""Operators whose result's length depends on data. They are priced for the length that the graph gives."""

from snugfit.internal.sizes import NONZERO, READ, UNIQUE
from snugfit.plugin import OpCall
from snugfit_meta_prop._ops.scatters import sorting
from snugfit_meta_prop._tables.costs import TEMPORARIES, Outputs, copies, perhaps
from snugfit_meta_prop._tables.operators import entry

# For the counts of each thread, or of each block on a card.
_COUNTING_BYTES = 1 << 12


@entry(TEMPORARIES, [NONZERO])
def _nonzero_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """Torch's own result is copied into rows."""
    on_card = [call.inputs[0].numel // 8] * (outputs[0].device.type != "cpu")
    return perhaps([outputs[0].nbytes, *copies(call.inputs), *on_card, _COUNTING_BYTES])


@entry(TEMPORARIES, [UNIQUE])
def _unique_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """It sorts a copy with its places, marks where the runs begin, and may copy what it returns."""
    source = call.inputs[0]
    return perhaps([*[source.nbytes] * 3, *[8 * source.numel] * 4, *sorting(source.numel), _COUNTING_BYTES])


@entry(TEMPORARIES, [READ])
def _read_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return perhaps(copies(call.inputs))
