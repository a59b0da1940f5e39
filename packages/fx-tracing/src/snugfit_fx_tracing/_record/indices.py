"""Takes integers out of an index. Torch would pin the length in `x[:, length - 1]`."""

from typing import Any

import torch


def selected_first(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """A view and an index that give the same as `tensor[index]`."""
    parts = list(index) if type(index) is tuple else [index]
    chosen = [at for at, each in enumerate(parts) if _may_vary(each)]
    if not (chosen and all(map(_is_simple, parts))):
        return tensor, index
    taken = list(map(_dimensions_taken, parts))
    rest = tensor.ndim - sum(taken)
    taken = [rest if each is ... else count for each, count in zip(parts, taken, strict=True)]
    if rest < 0 or sum(taken) > tensor.ndim:
        return tensor, index  # For torch's own error.
    for at in reversed(chosen):
        part, dim = parts.pop(at), sum(taken[:at])
        number: Any = part.item() if isinstance(part, torch.Tensor) else part
        if not -tensor.shape[dim] <= number < tensor.shape[dim]:
            raise IndexError(
                f"index {number} is out of bounds for dimension {dim} with size {tensor.shape[dim]}"
            )
        tensor = tensor.select(dim, number)
    return tensor, tuple(parts)


def _may_vary(part: Any) -> bool:
    """A plain number is treated alike, as the trace with symbols is compared with the plain one."""
    if isinstance(part, torch.Tensor):
        return not part.ndim and part.dtype in (torch.int32, torch.int64)
    return type(part) is torch.SymInt or (type(part) is int and abs(part) > 1)


def _is_simple(part: Any) -> bool:
    """A list or an array may be a mask."""
    return part is None or part is ... or isinstance(part, int | slice | torch.SymInt | torch.Tensor)


def _dimensions_taken(part: Any) -> int:
    if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or type(part) is bool else 1
