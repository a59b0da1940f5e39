"""Takes back what a call did before it ran out of memory or guessed wrong, so that it can be made again."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from snugfit._hardware.devices import rng_states, set_rng_states
from snugfit._plan.traces import Trace
from snugfit._torch_private import copies_of, unobserved

# Room for running statistics and counters. A cache that is written into is not worth a copy at each call.
_MOST_COPIED_BYTES = 4 << 20


def undo_for(
    trace: Trace, inputs: Sequence[torch.Tensor] | None, in_python: bool
) -> Callable[[], None] | None:
    """Called before the call runs. None if it would do something that cannot be taken back."""
    # A graph makes its side effects after it ends; the model's own Python makes them as it goes.
    if (in_python and trace.capture.has_side_effects) or not can_undo(trace, inputs):
        return None
    written = [inputs[at] for at in trace.written_inputs] if inputs else []
    with unobserved():
        return partial(_undo, written, copies_of(written), rng_states(trace.random_devices))


def can_undo(trace: Trace, inputs: Sequence[torch.Tensor] | None) -> bool:
    """What its graph does."""
    if trace.has_hidden_effects or (inputs is None and trace.written_inputs):
        return False
    written = [inputs[at] for at in trace.written_inputs] if inputs else []
    is_small = sum(each.nbytes for each in written) <= _MOST_COPIED_BYTES
    return is_small and not any(each.requires_grad for each in written)


def _undo(
    written: Sequence[torch.Tensor], copies: Sequence[torch.Tensor], states: dict[torch.device, torch.Tensor]
) -> None:
    with unobserved():
        for tensor, copy in zip(written, copies, strict=True):
            tensor.data.copy_(copy)  # An earlier call's backward pass may check its version.
        set_rng_states(states)
    torch.clear_autocast_cache()  # It would keep the failed attempt's casts of the weights.
