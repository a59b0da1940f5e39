"""add_product_ against its twin."""

import functools

import pytest
import torch

from snugfit_kernels._gradients.add_product import add_product_twin

add_product_ = torch.ops.snugfit.add_product_.default


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nothing_is_rounded_to_half_precision(maker, dtype, device):
    m = maker(dtype, device)
    pairs = [
        (m(1, 1), m(1, 1)),
        (m(5, 0), m(0, 3)),
        (m(1, 70), m(70, 9)),
        (m(521, 307).T, m(521, 601)),
        (m(7, 40, 66)[..., ::2], m(7, 1, 33).mT),
        (m(211, 300).expand(3, -1, -1), m(3, 300, 290)),
    ]
    for left, right in pairs:
        total = m(*left.shape[:-1], right.shape[-1], dtype=torch.float32)
        expected = add_product_twin(total.clone(), left, right)
        assert add_product_(total, left, right) is total
        torch.testing.assert_close(total, expected, rtol=0, atol=5e-4)


def test_bad_operands_are_named():
    total, half = torch.ones(3, 3), torch.ones(3, 3).bfloat16()
    with pytest.raises(TypeError, match="float32 total"):
        add_product_(half, half, half)
    with pytest.raises(ValueError, match=r"got \(3, 3\), \(3, 3\) and \(2, 3\)"):
        add_product_(total, half, half[:2])


@pytest.mark.parametrize("padded", ["rows", "depth", "columns"])
def test_padded_lines_are_added_whole(padded, device):
    torch.manual_seed(0)
    random = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    lines = random(19, 72)[:, :67]
    left, right = {
        "rows": (lines.T, random(19, 24)),
        "depth": (lines, random(67, 24)),
        "columns": (random(24, 19), lines),
    }[padded]
    total = torch.ones(len(left), right.shape[1], device=device)
    torch.ops.snugfit.add_product_(total, left, right)
    torch.testing.assert_close(total, 1 + left.float() @ right.float(), rtol=1e-4, atol=1e-4)
