"""One block of AlphaFold 2's Evoformer, without masks or dropout, written as the equations read.

Its attention scores grow with the cube of the residues, while its inputs grow with the square.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_WIDTH = 256
_PAIR_WIDTH = 128
_HEAD_WIDTH = 32
_OUTER_WIDTH = 32


class GatedAttention(nn.Module):
    """Multi-head attention along the second-last axis, with a sigmoid gate on the result."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        inner = heads * _HEAD_WIDTH
        self.q = nn.Linear(width, inner, bias=False)
        self.k = nn.Linear(width, inner, bias=False)
        self.v = nn.Linear(width, inner, bias=False)
        self.gate = nn.Linear(width, inner)
        self.out = nn.Linear(inner, width)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        q = self._split_heads(self.q(x))
        k = self._split_heads(self.k(x))
        v = self._split_heads(self.v(x))
        scores = (q * _HEAD_WIDTH**-0.5) @ k.transpose(-1, -2)
        if bias is not None:
            scores += bias.unsqueeze(1)
        mixed = scores.softmax(-1) @ v
        update: Tensor = self.out(mixed.transpose(-2, -3).flatten(-2) * self.gate(x).sigmoid())
        return update

    def _split_heads(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(-1, (self.heads, _HEAD_WIDTH))
        return heads.transpose(-2, -3)


class AxialAttention(nn.Module):
    """Residual attention within each row. With `pair_width`, every row shares a bias made from the pairs."""

    def __init__(self, width: int, heads: int, pair_width: int | None = None) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = GatedAttention(width, heads)
        self.bias: nn.Sequential | None = None
        if pair_width is not None:
            self.bias = nn.Sequential(nn.LayerNorm(pair_width), nn.Linear(pair_width, heads, bias=False))

    def forward(self, x: Tensor, pair: Tensor | None = None) -> Tensor:
        bias = None if pair is None or self.bias is None else self.bias(pair).permute(0, 3, 1, 2)
        update: Tensor = self.attention(self.norm(x), bias)
        return x + update


class Transition(nn.Sequential):
    """A residual feed-forward layer, four times as wide inside."""

    def __init__(self, width: int) -> None:
        hidden = 4 * width
        super().__init__(nn.LayerNorm(width), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = super().forward(x)  # type: ignore[no-untyped-call, unused-ignore]
        return x + update


class OuterProduct(nn.Module):
    """Updates each pair of residues with the outer product of their features, averaged over sequences."""

    def __init__(self, width: int, pair_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.a = nn.Linear(width, _OUTER_WIDTH)
        self.b = nn.Linear(width, _OUTER_WIDTH)
        self.out = nn.Linear(_OUTER_WIDTH**2, pair_width)

    def forward(self, msa: Tensor, pair: Tensor) -> Tensor:
        msa = self.norm(msa)
        a, b = self.a(msa), self.b(msa)
        update: Tensor = self.out(torch.einsum("bsid,bsje->bijde", a, b).flatten(-2) / a.shape[1])
        return pair + update


class TriangleProduct(nn.Module):
    """Updates each edge from the other two edges of every triangle; `equation` says which two."""

    def __init__(self, width: int, equation: str) -> None:
        super().__init__()
        self.equation = equation
        self.norm = nn.LayerNorm(width)
        self.mid_norm = nn.LayerNorm(width)
        self.a = nn.Linear(width, width)
        self.b = nn.Linear(width, width)
        self.gate_a = nn.Linear(width, width)
        self.gate_b = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, pair: Tensor) -> Tensor:
        z = self.norm(pair)
        a = self.a(z) * self.gate_a(z).sigmoid()
        b = self.b(z) * self.gate_b(z).sigmoid()
        update: Tensor = self.gate(z).sigmoid() * self.out(self.mid_norm(torch.einsum(self.equation, a, b)))
        return pair + update


class Evoformer(nn.Module):
    """One Evoformer block. It takes and returns `(node, pair)`.

    `node` is `(batch, sequences, residues, width)` and `pair` is `(batch, residues, residues, pair_width)`.
    """

    def __init__(self, width: int = _WIDTH, pair_width: int = _PAIR_WIDTH) -> None:
        super().__init__()
        self.row = AxialAttention(width, 8, pair_width)
        self.column = AxialAttention(width, 8)
        self.msa_transition = Transition(width)
        self.outer = OuterProduct(width, pair_width)
        self.outgoing = TriangleProduct(pair_width, "bikd,bjkd->bijd")
        self.incoming = TriangleProduct(pair_width, "bkid,bkjd->bijd")
        self.start = AxialAttention(pair_width, 4, pair_width)
        self.end = AxialAttention(pair_width, 4, pair_width)
        self.pair_transition = Transition(pair_width)

    def forward(self, node: Tensor, pair: Tensor) -> tuple[Tensor, Tensor]:
        node = self.row(node, pair)
        node = self.column(node.transpose(1, 2)).transpose(1, 2)
        node = self.msa_transition(node)
        pair = self.outer(node, pair)
        pair = self.outgoing(pair)
        pair = self.incoming(pair)
        pair = self.start(pair, pair)
        pair = pair.transpose(1, 2)
        pair = self.end(pair, pair).transpose(1, 2)
        return node, self.pair_transition(pair)


def example_inputs(sizes: Mapping[str, int]) -> tuple[tuple[Tensor, Tensor], dict[str, object]]:
    """Random `(args, kwargs)` for a block of the default widths."""
    sequences, residues = sizes["sequences"], sizes["residues"]
    return (torch.randn(1, sequences, residues, _WIDTH), torch.randn(1, residues, residues, _PAIR_WIDTH)), {}
