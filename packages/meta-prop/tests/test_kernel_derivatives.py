"""The axis rules, prices and derivatives of our own kernels."""

import pytest
import torch

import snugfit
from snugfit._graph.values import substitute
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost import pricer
from snugfit_meta_prop._oracle import check_axis_rules

aten, ours = torch.ops.aten, torch.ops.snugfit


def r(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype)


def check_price(op, *args):
    """The predicted temporaries hold, and are not far too high."""
    predicted = pricer()(OpCall(op, substitute(args, torch.Tensor, TensorMetadata.of))).temporary_bytes
    op(*args)
    with snugfit.watch(device=args[0].device) as usage:
        result = op(*args)
    made = () if op._schema.is_mutable else result if isinstance(result, tuple | list) else [result]
    measured = usage.peak_bytes - sum(each.untyped_storage().nbytes() for each in made)
    assert measured <= predicted + 2**21 * args[0].is_cuda
    assert args[0].is_cuda or predicted <= 1.1 * measured + 1024


def test_a_keyed_mask_divides_along_every_axis(device):
    rows, columns = torch.randint(2**62, (3, 211, 1)), torch.randint(2**62, (307,))
    assert len(check_axis_rules(ours.keyed_mask.default, rows[:, :5], columns[:7], 0.4)) == 3
    check_price(ours.keyed_mask.default, rows.to(device), columns.to(device), 0.4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        (aten.matmul, (5,), (5,)),
        (aten.matmul, (5,), (5, 3)),
        (aten.matmul, (5,), (2, 5, 3)),
        (aten.matmul, (2, 3, 5), (5,)),
        (aten.matmul, (2, 3, 5), (5, 3)),
        (aten.matmul, (3, 5), (2, 5, 3)),
        (aten.matmul, (1, 3, 5), (2, 5, 3)),
        (aten.matmul, (2, 3, 5), (1, 5, 3)),
        (aten.matmul, (2, 1, 3, 5), (4, 5, 3)),
        (aten.matmul, (2, 2, 3, 5), (2, 2, 5, 3)),
        (aten.bmm, (2, 3, 5), (2, 5, 3)),
        (aten.linear, (5,), (3, 5)),
        (aten.linear, (2, 3, 5), (4, 5)),
    ],
    ids=str,
)
def test_an_inner_axis_is_added_into_its_total(op, left, right, dtype):
    axes = check_axis_rules(op.default, r(*left, dtype=dtype), r(*right, dtype=dtype))
    assert axes[-1].reduction is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)], ids=str)
def test_adding_a_product_makes_no_partial_result(batch, dtype, device):
    op = ours.add_product_ if dtype == torch.bfloat16 else aten.baddbmm_ if batch else aten.addmm_
    left, right = r(*batch, 300, 401).to(device, dtype).mT, r(*batch, 300, 503).to(device, dtype)
    check_price(op.default, torch.zeros(*batch, 401, 503, device=device), left, right)
