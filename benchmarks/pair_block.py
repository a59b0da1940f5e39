"""The pair stack's block of AlphaFold 3, as its equations read. `by_kernels` runs it on cuEquivariance."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

WIDTH, HEADS = 128, 4


def _projection(outputs: int = WIDTH, inputs: int = WIDTH) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Multiplication(nn.Module):
    def __init__(self, is_outgoing: bool) -> None:
        super().__init__()
        self.is_outgoing, self.first_norm, self.second_norm = (
            is_outgoing,
            nn.LayerNorm(WIDTH),
            nn.LayerNorm(WIDTH),
        )
        self.edges, self.edge_gate = _projection(2 * WIDTH), _projection(2 * WIDTH)
        self.result, self.result_gate = _projection(), _projection()

    def forward(self, pair: Tensor, mask: Tensor) -> Tensor:
        normal = self.first_norm(pair)
        edges = self.edges(normal) * torch.sigmoid(self.edge_gate(normal)) * mask.unsqueeze(-1)
        equation = "bikc,bjkc->bijc" if self.is_outgoing else "bkic,bkjc->bijc"
        triangles = self.second_norm(torch.einsum(equation, *edges.chunk(2, -1)))
        return self.result(triangles) * torch.sigmoid(self.result_gate(normal))

    def by_kernels(self, pair: Tensor, mask: Tensor) -> Tensor:
        from cuequivariance_torch import triangle_multiplicative_update

        weights = {}
        for side, (norm, layer, gate) in {
            "in": (self.first_norm, self.edges, self.edge_gate),
            "out": (self.second_norm, self.result, self.result_gate),
        }.items():
            weights |= {f"norm_{side}_weight": norm.weight, f"norm_{side}_bias": norm.bias}
            weights |= {f"p_{side}_weight": layer.weight, f"g_{side}_weight": gate.weight}
        direction = "outgoing" if self.is_outgoing else "incoming"
        return triangle_multiplicative_update(pair, direction, mask, **weights, eps=self.first_norm.eps)


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor, scale: float) -> Tensor:
    scores = (query * scale) @ key.mT + 1e9 * (mask - 1) + bias
    return torch.softmax(scores, -1) @ value


def _attend_by_kernel(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, mask: Tensor, scale: float
) -> Tensor:
    from cuequivariance_torch import triangle_attention

    return triangle_attention(query, key, value, bias.float(), mask.bool(), scale)


class _Attention(nn.Module):
    def __init__(self, by_columns: bool) -> None:
        super().__init__()
        self.by_columns, self.norm, self.to_bias = by_columns, nn.LayerNorm(WIDTH), _projection(HEADS)
        self.to_heads = nn.ModuleList(_projection() for _ in "qkv")
        self.result, self.gate = _projection(), _projection()

    def forward(self, pair: Tensor, mask: Tensor, attend: Callable[..., Tensor] = _attend) -> Tensor:
        def turned(tensor: Tensor) -> Tensor:
            return tensor.transpose(1, 2) if self.by_columns else tensor

        normal = self.norm(turned(pair))
        heads = [layer(normal).unflatten(-1, (HEADS, -1)).transpose(2, 3) for layer in self.to_heads]
        bias = self.to_bias(normal).movedim(-1, 1).unsqueeze(1)
        mixed = attend(*heads, bias, turned(mask)[:, :, None, None], (WIDTH // HEADS) ** -0.5)
        return turned(self.result(mixed.transpose(2, 3).flatten(3) * torch.sigmoid(self.gate(normal))))

    def by_kernels(self, pair: Tensor, mask: Tensor) -> Tensor:
        return self(pair, mask, _attend_by_kernel)


class PairBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.updates = nn.ModuleList([*map(_Multiplication, (True, False)), *map(_Attention, (False, True))])
        self.norm, self.narrow = nn.LayerNorm(WIDTH), _projection(inputs=4 * WIDTH)
        self.widen, self.gate = _projection(4 * WIDTH), _projection(4 * WIDTH)

    def forward(self, pair: Tensor, mask: Tensor, by_kernels: bool = False) -> Tensor:
        for update in self.updates:
            pair = pair + (update.by_kernels if by_kernels else update)(pair, mask)
        normal = self.norm(pair)
        return pair + self.narrow(nn.functional.silu(self.gate(normal)) * self.widen(normal))
