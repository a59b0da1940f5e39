"""The plain PyTorch definition of attention."""

from collections.abc import Sequence

import torch
from torch import Tensor


def attention_twin(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    biases: Sequence[Tensor],
    keep: Tensor | None,
    fill: float,
    scale: float,
) -> Tensor:
    """What `attention` computes, spelled out. It allocates all the scores, and it is differentiable."""
    scores = query @ key.mT * scale
    for bias in biases:
        scores = scores + bias
    if keep is not None:
        scores = torch.where(keep, scores, fill)
    return scores.softmax(-1).to(value.dtype) @ value
