"""The device that a command is about, which need not be here, and how much it holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import torch

from snugfit import SnugfitError
from snugfit.internal.devices import (
    assumed_card,
    assuming,
    assumption,
    card_named,
    card_of,
    hardware,
    is_real,
)
from snugfit.internal.planning import USABLE
from snugfit.internal.text import forgotten_unit_hint, format_size, parse_size
from snugfit_cli._terminal.options import Request
from snugfit_cli._terminal.output import Report
from snugfit_kernels.internal import assumed_capability

P = ParamSpec("P")
Command = Callable[Concatenate[Request, P], Report]


def on_the_named_card(command: Command[P]) -> Command[P]:
    """Prices all that the command traces and plans for `--card`, if that was given."""

    @wraps(command)
    def run(request: Request, /, *args: P.args, **kwargs: P.kwargs) -> Report:
        card = None if request.card is None else card_named(request.card)
        token = assumed_capability.set(card.capability if card else None)
        try:
            with assuming(card):
                return command(request, *args, **kwargs)
        finally:
            assumed_capability.reset(token)

    return run


def choose_device(given: str | None, *, is_card: bool = False, must_be_here: bool = False) -> torch.device:
    """`is_card` says that a size of memory was given, which is a GPU's unless another device is named."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    named = assumed_card()
    try:
        device = torch.device((given or ("cuda" if count or is_card or named else "cpu")).lower())
    except RuntimeError:
        raise SnugfitError(f"Cannot read device {given!r}. Try cpu, cuda or cuda:1.") from None
    if named and device.type != "cuda":
        raise SnugfitError(f"--card {named.name} is a GPU, but --device is {device}. Leave out one of them.")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise SnugfitError(f"snugfit does not support the device {given!r}. Try cpu, cuda or cuda:1.")
    device = torch.device("cuda", device.index or 0)
    if named and must_be_here:
        raise SnugfitError(
            f"--confirm runs on this machine, not on --card {named.name}. Leave out one of them."
        )
    if must_be_here and not is_here(device):
        raise SnugfitError(f"Cannot run on {device}: torch finds {count} CUDA devices. Try --device cpu.")
    if is_here(device) and not named:
        torch.cuda.set_device(device)  # From now on, prices are for this card.
    return device


def is_here(device: torch.device) -> bool:
    return device.type == "cpu" or (torch.cuda.is_available() and device.index < torch.cuda.device_count())


def name_of(device: torch.device) -> str:
    return f"{device} ({card_of(device).name})" if is_real(device) or assumed_card() else str(device)


def card_lines(device: torch.device) -> list[str]:
    """What was assumed of the card, which decides the kernels and so their memory."""
    if device.type != "cuda":
        return []
    hint = " An older card may need more memory: name yours with --card."
    return [assumption(device) + hint * (not is_real(device) and not assumed_card())]


def card_data(device: torch.device) -> dict[str, Any] | None:
    if device.type != "cuda":
        return None
    source = "here" if is_real(device) else "named" if assumed_card() else "default"
    name, capability, multiprocessors, *_ = card_of(device)
    return {"name": name, "capability": capability, "multiprocessors": multiprocessors, "source": source}


@dataclass(frozen=True)
class Capacity:
    available_bytes: int
    """What tensors can have."""
    description: str
    is_here: bool

    def budget_beside(self, resident_bytes: int) -> int:
        """A budget for calls, with the margin for fragmentation that `"auto"` leaves."""
        return typeable(max(int((self.available_bytes - resident_bytes) * USABLE), 0))


def capacity_of(device: torch.device, memory: str | None) -> Capacity:
    if memory is None and (card := assumed_card()):
        memory = f"{card.memory_bytes}B"
    if memory is None:
        if not is_here(device):
            raise SnugfitError(
                f"There is no {device} here. Name it, as in --card T4, "
                "or give its size, as in --device-memory 24GiB."
            )
        free = max(hardware(device).free_bytes(), 0)
        return Capacity(free, f"{name_of(device)}, with {format_size(free)} free", True)
    total = parse_size(memory, what="--device-memory")
    context = hardware(device).context_bytes
    if (hint := forgotten_unit_hint(memory)) or total <= context:
        needs = f": a CUDA context alone takes up to {format_size(context)}" if context else ""
        raise SnugfitError(f"--device-memory {format_size(total)} is too small{needs}.{hint}")
    if not context:
        return Capacity(total, f"a CPU with {format_size(total)}", False)
    where = f"a card of {format_size(total)}, less {format_size(context)} for the CUDA context"
    return Capacity(total - context, where, False)


def typeable(size: int) -> int:
    """Rounded down to three digits of a binary unit, so that its printed form is no larger than `size`."""
    unit = 1024 ** max((size.bit_length() - 1) // 10, 0)
    scale = 100 if size < 10 * unit else 10 if size < 100 * unit else 1
    return size * scale // unit * unit // scale  # type: ignore[no-any-return]


def as_typed(size: int) -> str:
    return format_size(size).replace(" ", "")
