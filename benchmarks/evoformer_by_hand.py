"""The Evoformer block as an expert would chunk it: each stage loops over rows and writes in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def _attend(stage: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    attention, normed = stage.attention, stage.norm(x)
    q, k, v = (
        p(normed)[0].unflatten(-1, (-1, 32)).transpose(1, 2) for p in (attention.q, attention.k, attention.v)
    )
    mixed = scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2).flatten(-2)
    return x + attention.out(mixed[None] * attention.gate(normed).sigmoid())


def _attend_whole(kernel: Callable[..., Tensor], stage: Any, pair: Tensor) -> Tensor:
    """By a kernel for triangle attention, which takes all rows at once."""
    attention, normed = stage.attention, stage.norm(pair)
    q, k, v = (
        p(normed).unflatten(-1, (-1, 32)).movedim(3, 1) for p in (attention.q, attention.k, attention.v)
    )
    hidden = torch.zeros(pair.shape[:3], dtype=torch.bool, device=pair.device)
    mixed = kernel(q, k, v, _pair_bias(stage, pair), hidden).movedim(1, 3).flatten(-2)
    return pair + attention.out(mixed * attention.gate(normed).sigmoid())


def _pair_bias(stage: Any, pair: Tensor) -> Tensor:
    return stage.bias(pair).permute(0, 3, 1, 2).contiguous()


def _outer(stage: Any, pair: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return pair + stage.out(torch.einsum("bsid,bsje->bijde", a, b).flatten(-2) / a.shape[1])


def _sides(stage: Any, pair: Tensor) -> tuple[Tensor, Tensor]:
    normed = stage.norm(pair)
    return stage.a(normed) * stage.gate_a(normed).sigmoid(), stage.b(normed) * stage.gate_b(normed).sigmoid()


def _triangle_update(stage: Any, pair: Tensor, product: Tensor) -> Tensor:
    return pair + stage.gate(stage.norm(pair)).sigmoid() * stage.out(stage.mid_norm(product))


def _transition(stage: Any, x: Tensor) -> Tensor:
    return stage(x)


def by_hand(
    block: Any, rows: int, wrap: Callable[[Any], Any] = lambda body: body, triangle_kernel: Any = None
) -> Callable[..., Any]:
    """With torch's fused attention. `wrap` compiles the loop bodies."""
    attend, pair_bias, outer, sides, update, transition = map(
        wrap, (_attend, _pair_bias, _outer, _sides, _triangle_update, _transition)
    )

    whole = wrap(partial(_attend_whole, triangle_kernel))

    def loop(source: Tensor, target: Tensor, body: Callable[[Tensor, slice], Tensor]) -> Tensor:
        for start in range(0, source.shape[1], rows):
            part = slice(start, start + rows)
            target[:, part] = body(source[:, part], part)
        return target

    def attention(stage: Any, source: Tensor, target: Tensor, pair: Tensor | None) -> Tensor:
        bias = None if pair is None else pair_bias(stage, pair)
        return loop(source, target, lambda x, _: attend(stage, x, bias))

    def triangle(stage: Any, pair: Tensor) -> None:
        product = torch.einsum(stage.equation, *sides(stage, pair))
        loop(pair, pair, lambda z, part: update(stage, z, product[:, part]))

    def run(node: Tensor, pair: Tensor) -> tuple[Tensor, Tensor]:
        node = attention(block.row, node, torch.empty_like(node), pair)
        attention(block.column, node.transpose(1, 2), node.transpose(1, 2), None)
        loop(node, node, lambda x, _: transition(block.msa_transition, x))
        normed = block.outer.norm(node)
        a, b = block.outer.a(normed), block.outer.b(normed)
        del normed
        pair = loop(pair, torch.empty_like(pair), lambda z, part: outer(block.outer, z, a[:, :, part], b))
        triangle(block.outgoing, pair)
        triangle(block.incoming, pair)
        if triangle_kernel is None:
            attention(block.start, pair, pair, pair)
            attention(block.end, *[pair.transpose(1, 2)] * 3)
        else:
            pair = whole(block.end, whole(block.start, pair).transpose(1, 2)).transpose(1, 2)
        return node, loop(pair, pair, lambda z, _: transition(block.pair_transition, z))

    return run
