"""What the layers of a sharded MLP become. Their parameters are DTensors; what they compute on is local.

Torch's `RowwiseParallel` takes the hidden shards to be equal, and both of its styles cut a lazily built
weight off from its record, so neither is used.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import fx, nn
from torch.nn import functional


class ColumnLinear(nn.Linear):
    """From a replicated input to this rank's part of the output features."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return column_linear(input, self.weight, self.bias)


class RowLinear(nn.Linear):
    """From this rank's part of the input features to a replicated output."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return row_linear(input, self.weight, self.bias)


class ShardDropout(nn.Dropout):
    """Draws the mask of the whole width and uses this rank's part, so all generators advance alike."""

    width: int
    start: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or not self.p:
            return input
        return shard_dropout(input, self.p, self.inplace, self.width, self.start)


def column_linear(whole: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    shared = _Share.apply(whole, weight.device_mesh.get_group())
    return functional.linear(shared, weight.to_local(), None if bias is None else bias.to_local())


def row_linear(part: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    partial = functional.linear(part, weight.to_local())
    total: torch.Tensor = _Sum.apply(partial, weight.device_mesh.get_group())
    return total if bias is None else total.add_(bias.to_local())  # In place, it keeps autocast's dtype.


def shard_dropout(part: torch.Tensor, p: float, inplace: bool, width: int, start: int) -> torch.Tensor:
    mask = part.new_empty((*part.shape[:-1], width), dtype=torch.bool).bernoulli_(1 - p)
    kept = mask.narrow(-1, start, part.size(-1)).clone()  # A view would keep the whole mask until backward.
    return (part.mul_(kept) if inplace else part * kept).mul_(1 / (1 - p) if p < 1 else 0)


# A later trace keeps these as calls. Tracing into them would lose the all-reduce of the backward pass.
fx.wrap("column_linear")
fx.wrap("row_linear")
fx.wrap("shard_dropout")


class _Share(torch.autograd.Function):
    """A replicated value, of whose gradient each rank computes a part."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient, ctx.group), None


class _Sum(torch.autograd.Function):
    """The sum over the ranks, whose gradient is replicated."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Share.apply(gradient, ctx.group), None
