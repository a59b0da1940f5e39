"""Each Triton kernel on a tensor of more than 2³¹ elements, whose end is compared with that end alone."""

import pytest
import torch
from torch.testing import assert_close

from snugfit_kernels import attention, attention_twin, dense_copy
from snugfit_kernels._cross_entropy.operator import cross_entropy_rows_twin
from snugfit_kernels._gradients.scale import scale_
from snugfit_kernels._layer_norm.operator import layer_norm_twin
from snugfit_kernels._linear.operator import linear_twin

pytestmark = pytest.mark.gpu
ours, END = torch.ops.snugfit, slice(-5, None)


def large(*shape, dtype=torch.bfloat16):
    """With as many more in its first dimension as it takes."""
    torch.cuda.empty_cache()
    return torch.randn(2**31 // torch.Size(shape).numel() + 7, *shape, dtype=dtype, device="cuda")


def test_dense_copy():
    source = large(2**15 + 5).T
    assert torch.equal(dense_copy(source)[END], source[END])


def test_layer_norm():
    source = large(128)
    for each in (source, source.view(128, -1).T):
        assert_close(
            ours.layer_norm(each, None, None, 1e-5)[END], layer_norm_twin(each[END], None, None, 1e-5)
        )


def test_linear():
    source, weight = large(32, dtype=torch.float32), torch.randn(32, 32, device="cuda")
    for each in (source, source.view(32, -1).T):
        assert_close(ours.linear(each, weight, None)[END], linear_twin(each[END], weight, None))


def test_attention_and_its_gradients():
    source, bias = large(2, 16, 32).requires_grad_(), torch.randn(16, 16, device="cuda").bfloat16()
    end = source.detach()[END].float().requires_grad_()
    bias, its_bias = bias.requires_grad_(), bias.detach().float().requires_grad_()
    result, expected = (
        attention(*[source] * 3, [bias], None, 0.0, 0.1),
        attention_twin(*[end] * 3, [its_bias], None, 0.0, 0.1),
    )
    result[END].sum().backward()
    expected.sum().backward()
    for found, wanted in ((result[END], expected), (source.grad[END], end.grad), (bias.grad, its_bias.grad)):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_cross_entropy_and_its_gradient():
    logits = large(50_257)
    labels = torch.randint(50_257, logits.shape[:1], device="cuda")
    losses, *statistics = ours.cross_entropy_rows(logits, labels, 1.0, 0.0, False)
    gradient = ours.cross_entropy_gradient(logits, labels, *statistics, torch.ones_like(losses), 1.0, 0.0)
    end = logits[END].clone().requires_grad_()
    (expected := cross_entropy_rows_twin(end, labels[END], 1.0, 0.0)).sum().backward()
    assert_close((losses[END], gradient[END]), (expected, end.grad))


def test_keyed_mask():
    rows, columns = (torch.randint(1 << 62, shape, device="cuda") for shape in ((2**16 + 3, 1), (1, 2**15)))
    assert torch.equal(
        ours.keyed_mask(rows, columns, 0.3)[END].cpu(), ours.keyed_mask(rows[END].cpu(), columns.cpu(), 0.3)
    )


def test_scale():
    expected = (source := large(128))[END] * 3
    scale_(source, torch.tensor(3.0, device="cuda"))
    assert torch.equal(source[END], expected)
