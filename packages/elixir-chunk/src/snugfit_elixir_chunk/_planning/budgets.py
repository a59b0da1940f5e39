"""What the two budgets come to for this rank, given the machine and the ranks that share it."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from snugfit import SnugfitError
from snugfit.internal.devices import CPU, free_host_bytes, hardware
from snugfit.internal.planning import USABLE, DeviceOptions, auto_host_bytes
from snugfit.internal.text import forgotten_unit_hint, format_size
from snugfit_elixir_chunk._runtime.ranks import Ranks

_UNKNOWN = 1 << 60


@dataclass(frozen=True)
class Limit:
    name: str
    given: object
    given_bytes: int | None
    """None for "auto"."""
    nbytes: int

    def __str__(self) -> str:
        is_cut = self.nbytes != self.given_bytes
        return f"{self.name} of {format_size(self.nbytes)}" + " (all that is free for this rank)" * is_cut

    @property
    def hint(self) -> str:
        return forgotten_unit_hint(self.given) if self.given_bytes else ""


class Limits(NamedTuple):
    device: Limit
    host: Limit

    def for_activations(self, device: torch.device, state_bytes: int) -> int:
        """On the host, beside all the state that may ever have to go there."""
        left = max(self.host.nbytes - state_bytes, 0)
        return auto_host_bytes(device, left) if self.host.given_bytes is None else left


def limits(
    options: DeviceOptions, device: torch.device, weights: Iterable[torch.Tensor], ranks: Ranks
) -> Limits:
    """A collective. A budget is cut to what is free, so that too large a model is refused, not killed."""
    weights = list(weights)
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    places = ranks.collect((socket.gethostname(), card))
    host, _ = place = places[ranks.rank]

    def free(where: torch.device, sharers: int) -> int:
        """The weights' own memory is given up as they are taken over."""
        released = sum(each.nbytes for each in weights if each.device == where)
        found = free_host_bytes() if where == CPU else hardware(where).free_bytes()
        return min(ranks.collect(_UNKNOWN if found is None else max(found, 0) // sharers + released))

    on_host = free(CPU, sum(name == host for name, _ in places))
    on_device = free(device, places.count(place)) if card else on_host
    device_bytes, host_bytes = options.device_bytes, options.host_bytes
    if on_host == _UNKNOWN and (host_bytes is None or (device_bytes is None and not card)):
        raise SnugfitError(
            "A budget of 'auto' needs to know how much of the host's memory is free, and this system does "
            f"not say. Give {'host_budget' if card else 'device_budget and host_budget'} in bytes."
        )
    if device_bytes is None:
        device_bytes = max(int(on_device * USABLE) - (0 if card else host_bytes or 0), on_device // 8)
    device_bytes = min(ranks.collect(min(device_bytes, on_device)))
    on_host -= 0 if card else device_bytes
    host_bytes = min(ranks.collect(int(on_host * USABLE) if host_bytes is None else min(host_bytes, on_host)))
    return Limits(
        Limit("device_budget", options.device_budget, options.device_bytes, device_bytes),
        Limit("host_budget", options.host_budget, options.host_bytes, host_bytes),
    )
