"""Seeds each random operator of a sharded call, so that shards draw differently and replicas alike.

The seed passes from one such operator to the next as a tensor on the CPU, so a plan can serve every call.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from snugfit.internal.devices import CPU, rng_states, set_rng_states
from snugfit_autoparallel._lower.norms import NAMESPACE


@torch.library.custom_op(f"{NAMESPACE}::reseed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def reseed(seed: Tensor, piece: list[int], card: int) -> Tensor:
    """Gives the next seed. `card` is -1 for the CPU."""
    generator = torch.default_generator if card < 0 else torch.cuda.default_generators[card]
    generator.manual_seed(hash((int(seed), *piece)) % 2**63)
    return seed + 1


reseed.register_fake(lambda seed, piece, card: torch.empty_like(seed))


@contextmanager
def keeping_generators(device: torch.device, is_random: bool = True) -> Iterator[None]:
    states = rng_states({CPU, device} if is_random else ())
    try:
        yield
    finally:
        set_rng_states(states)
