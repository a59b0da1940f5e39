"""The device that a command is about, which need not be here, and how much it holds."""

from dataclasses import dataclass

import torch

from snugfit import SnugfitError
from snugfit._fit.budgets import USABLE, free_bytes
from snugfit._sizes import forgotten_unit_hint, format_size, parse_size

# The CUDA context and the kernels and workspaces of cuBLAS and cuDNN. It varies by card, so it is set high.
CONTEXT_BYTES = 768 << 20


def choose_device(given: str | None, *, is_card: bool = False, must_be_here: bool = False) -> torch.device:
    """`is_card` says that a size of memory was given, which is a GPU's unless another device is named."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    try:
        device = torch.device((given or ("cuda" if count or is_card else "cpu")).lower())
    except RuntimeError:
        raise SnugfitError(f"Cannot read device {given!r}. Try cpu, cuda or cuda:1.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise SnugfitError(f"snugfit does not support the device {given!r}. Try cpu, cuda or cuda:1.")
    device = torch.device("cuda", device.index or 0)
    if must_be_here and not is_here(device):
        raise SnugfitError(f"Cannot run on {device}: torch finds {count} CUDA devices. Try --device cpu.")
    if is_here(device) and not is_card:
        torch.cuda.set_device(device)  # From now on, times are predicted for this card.
    return device


def is_here(device: torch.device) -> bool:
    return device.type == "cpu" or (torch.cuda.is_available() and device.index < torch.cuda.device_count())


def name_of(device: torch.device) -> str:
    is_card = device.type == "cuda" and is_here(device)
    return f"{device} ({torch.cuda.get_device_name(device)})" if is_card else str(device)


@dataclass(frozen=True)
class Capacity:
    available_bytes: int
    """What tensors can have."""
    description: str
    is_here: bool

    def room_beside(self, resident_bytes: int) -> int:
        """A budget for calls, with the margin for fragmentation that `"auto"` leaves."""
        return typeable(max(int((self.available_bytes - resident_bytes) * USABLE), 0))


def capacity_of(device: torch.device, memory: str | None) -> Capacity:
    if memory is None:
        if not is_here(device):
            raise SnugfitError(f"There is no {device} here. Give its size, as in --device-memory 24GiB.")
        free = max(free_bytes(device), 0)
        return Capacity(free, f"{name_of(device)}, with {format_size(free)} free", True)
    total = parse_size(memory, what="--device-memory")
    context = CONTEXT_BYTES if device.type == "cuda" else 0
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
