"""What the two budgets come to for this rank, given the machine and the ranks that share it."""

import socket
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from snugfit import SnugfitError
from snugfit.internal.devices import CPU, free_host_bytes, hardware
from snugfit.internal.planning import USABLE
from snugfit.internal.text import forgotten_unit_hint, format_size, parse_size
from snugfit_elixir_chunk._runtime.ranks import Ranks

_UNKNOWN = 1 << 60


@dataclass(frozen=True)
class Limit:
    name: str
    given: object
    nbytes: int

    def __str__(self) -> str:
        is_given = self.nbytes == parse(self.given, self.name)
        return f"{self.name} of {format_size(self.nbytes)}" + " (all that is free for this rank)" * (
            not is_given
        )

    @property
    def hint(self) -> str:
        return "" if parse(self.given, self.name) is None else forgotten_unit_hint(self.given)


def parse(value: object, name: str) -> int | None:
    """None for "auto"."""
    return (
        None if isinstance(value, str) and value.strip().lower() == "auto" else parse_size(value, what=name)
    )


def limits(
    device_budget: object,
    host_budget: object,
    device: torch.device,
    weights: Iterable[torch.Tensor],
    ranks: Ranks,
) -> tuple[Limit, Limit]:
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
    device_bytes, host_bytes = parse(device_budget, "device_budget"), parse(host_budget, "host_budget")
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
    return Limit("device_budget", device_budget, device_bytes), Limit("host_budget", host_budget, host_bytes)
