"""Spells out a loss whose scalar result keeps the memory of all its terms, as `mse_loss` does on CPU.

The search takes a result to be as large after a loop as without one, so it would see no gain in dividing it.
"""

import torch
from torch import fx

from snugfit.internal.operators import operators, positional
from snugfit.plugin import Match, Op, Rewrite

aten = torch.ops.aten

_LOSSES = operators("mse_loss.default smooth_l1_loss.default huber_loss.default binary_cross_entropy.default")
_UNREDUCED, _TOTALS = 0, {1: aten.mean.default, 2: aten.sum.default}


def _spell_out(match: Match) -> fx.Node | None:
    known, named, op = match.facts.nodes[match.node], match.named(), match.node.target
    if named["reduction"] not in _TOTALS or known.allocated_bytes <= match.facts.rounded(known.value.nbytes):
        return None
    args, kwargs = positional(op, {**named, "reduction": _UNREDUCED})
    return match.one(_TOTALS[named["reduction"]], match(op, *args, **kwargs))


REDUCED_LOSS = Rewrite(Op(_LOSSES), _spell_out)
