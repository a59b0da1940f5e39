"""Takes back the parts of a call that have run, so that the call can start again."""

from collections.abc import Iterable

import torch

from snugfit.internal.calls import has_storage, unobserved
from snugfit.internal.devices import CPU, rng_states, set_rng_states
from snugfit.plugin import Call
from snugfit_fx_tracing import _torch_private as private
from snugfit_fx_tracing._guards.reach import Reach
from snugfit_fx_tracing._guards.state import tensors_in
from snugfit_fx_tracing._replay.effects import Undo

# Room for running statistics and counters. A cache that is written into is not worth a copy at each call.
_MOST_COPIED_BYTES = 4 << 20


class Rewind:
    """Made before the call runs. `reach` is the Python state that its trace found, up to the first gap."""

    def __init__(self, reach: Reach, call: Call, device: torch.device) -> None:
        self._python = Undo(reach, call._containers)
        with unobserved():
            self._rng_states = rng_states({CPU, device})
            tensors = filter(has_storage, (*call.tensors, *tensors_in(reach)))
            self._versions = [(each, private.VERSION_OF(each)) for each in tensors if not each.is_inference()]
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self.obstacle = "it has an iterator or an open file" if reach.iterators else None
        """Why the call can no longer be taken back."""

    def keep(self, written: Iterable[torch.UntypedStorage]) -> None:
        """Before a write into memory that is older than the call."""
        for storage in (each for each in written if each not in self._copies):
            if storage.nbytes() + sum(each.nbytes() for each in self._copies) > _MOST_COPIED_BYTES:
                self.obstacle = "it has written into a large tensor"
            if self.obstacle is None:
                self._copies[storage] = torch.UntypedStorage(storage.nbytes(), device=CPU).copy_(storage)

    def take_back(self) -> bool:
        """If it cannot, it changes nothing."""
        with unobserved():
            written = (each for each, version in self._versions if private.VERSION_OF(each) != version)
            if any(each.untyped_storage() not in self._copies for each in written):
                self.obstacle = self.obstacle or "it has written into a tensor where snugfit cannot follow"
            if self.obstacle is not None:
                return False
            for storage, copy in self._copies.items():
                storage.copy_(copy)
            set_rng_states(self._rng_states)
        self._python.restore_all()
        torch.clear_autocast_cache()  # It would keep the first attempt's casts of the weights.
        return True
