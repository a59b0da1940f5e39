"""The values of a model that was built on the meta device, for the packages that take such a model over."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import nn

from snugfit._errors import SnugfitError
from snugfit._operators.values import instances, substitute
from snugfit._python.objects import Sealed
from snugfit._registry import ask
from snugfit._torch_private import storage_id

_MODULES_OWN = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class FileRange:
    """Where a file has some of a tensor's elements, in order."""

    file: Path
    stamp: tuple[int, int] | None
    """The file's size and its time of change, in nanoseconds."""
    start_byte: int
    numel: int
    dtype: torch.dtype


def file_ranges(make: Callable[[], torch.Tensor]) -> Sequence[FileRange]:
    """Those of all its elements, if a lazy value is only read from files and given its dtype."""
    return getattr(make, "file_ranges", ())


def take_lazy_values(model: nn.Module) -> dict[str, Callable[[], torch.Tensor]]:
    """For each meta parameter and buffer, a function that makes its value.

    Plain attributes, such as the `weight` of `nn.utils.weight_norm`, get their values now, on the CPU.
    """
    meta = [each for each in (*model.parameters(), *model.buffers()) if each.is_meta]
    if not meta:
        return {}
    makers = dict(ask("snugfit_lazy_values", model=model))
    registered, value_of = set(map(storage_id, meta)), cache(_value_of)
    for module in model.modules():
        for name, value in vars(module).items():
            if name in _MODULES_OWN or isinstance(value, Sealed):
                continue
            storages = {storage_id(each) for each in instances(value, torch.Tensor) if each.is_meta}
            # A copy of a view would no longer follow its base. `spectral_norm` renews its own in each call.
            if storages and (storages.isdisjoint(registered) or hasattr(module, f"{name}_orig")):
                vars(module)[name] = substitute(value, torch.Tensor, value_of)
    return makers


def _value_of(tensor: torch.Tensor) -> torch.Tensor:
    """One that has no record stays as it is, and a call that reads it is refused by its name."""
    if tensor.is_meta:
        (holder := nn.Module()).register_buffer("value", tensor)
        with suppress(SnugfitError):
            tensor = ask("snugfit_lazy_values", model=holder)["value"]()
    return tensor
