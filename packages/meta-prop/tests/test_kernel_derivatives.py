"""The axis rules, prices and derivatives of our own kernels."""

import pytest
import torch

import snugfit
from derivative_checks import check_derivative, derivative_graph
from snugfit._operators.values import substitute
from snugfit.plugin import OpCall, TensorMetadata, check_axis_rules
from snugfit_kernels import _fused
from snugfit_kernels._attention import operator as _attention
from snugfit_kernels._attention import rules
from snugfit_meta_prop._calls.price import pricer
from snugfit_meta_prop._tables.derivatives import Form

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


def attention_call(rows=3, length=5, dtype=torch.float64):
    """The keys are shared by the heads, one bias by the rows, and the other by heads and queries."""
    shapes = [(rows, 2, length, 4), (rows, 1, 7 * length, 4), (rows, 2, 7 * length, 3)]
    biases = [r(length, 7 * length, 2, dtype=dtype).permute(2, 0, 1), r(rows, 1, 1, 7 * length, dtype=dtype)]
    return *(r(*shape, dtype=dtype) for shape in shapes), biases, r(length, 7 * length) > -1, 0.5, 0.7


def attention_steps(call):
    """Each operator of a forward and backward, with its arguments."""
    saved = ours.attention_with_statistics(*call)
    before = (torch.randn_like(saved[0]), *call[:5])
    for_query = (*before, list(saved), *call[5:])
    shared = (*before, [ours.attention_query_gradient(*for_query)[1].float(), *saved[1:]], *call[5:])
    return [
        (ours.attention_with_statistics.default, call),
        (ours.attention_query_gradient.default, for_query),
        (ours.attention_key_value_gradients.default, (*shared, False)),
        *((ours.attention_bias_gradient.default, (*shared, index, False)) for index in (0, 1)),
    ]


def loss_steps(logits):
    rows, classes = logits.shape
    labels = torch.randint(classes, (rows,), device=logits.device)
    labels[1] = -100
    losses, *statistics = ours.cross_entropy_rows(logits, labels, 0.9, 0.1 / classes, False)
    return [
        (ours.cross_entropy_rows.default, (logits, labels, 0.9, 0.1 / classes, False)),
        (ours.cross_entropy_rows.default, (logits, labels, 1.0, 0.0, True)),
        (ours.cross_entropy_gradient.default, (logits, labels, *statistics, losses, 0.9, 0.1 / classes)),
        (ours.weigh_labels.default, (losses, labels, logits[0].to(losses), classes, -100)),
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_attention_divides_by_row_head_and_query(dtype):
    found = [check_axis_rules(op, *args) for op, args in attention_steps(attention_call(dtype=dtype))]
    reduced = ["".join("r" if axis.reduction else "-" for axis in axes) for axes in found]
    assert reduced == ["---", "---", "--r", "r--", "-rr"]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_cross_entropy_divides_by_row_and_class(dtype):
    assert [len(check_axis_rules(op, *args)) for op, args in loss_steps(r(7, 5, dtype=dtype).T)] == [
        2,
        2,
        2,
        1,
    ]


def test_a_piece_of_the_classes_may_be_all_masked():
    logits = r(3, 6).index_fill(1, torch.tensor([0, 1, 4]), -torch.inf)
    check_axis_rules(ours.cross_entropy_rows.default, logits, torch.tensor([2, 3, 5]), 1.0, 0.0, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [5, 101])
def test_workspaces_are_predicted(dtype, size, device):
    call = substitute(attention_call(5, size, dtype), torch.Tensor, lambda each: each.to(device))
    logits = r(3 * size, 1009).to(device, dtype)
    for op, args in (*attention_steps(call), *loss_steps(logits), *loss_steps(logits.T)):
        check_price(op, *args)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("learning", ["11111", "01000", "00010", "10001"])
def test_the_derivative_of_attention(learning, saves, monkeypatch, device):
    call = substitute(attention_call(dtype=torch.float32), torch.Tensor, lambda each: each.to(device))
    for tensor, flag in zip((*call[:3], *call[3]), learning, strict=True):
        tensor.requires_grad_(flag == "1")
    if saves:  # as on CUDA
        for module in (rules, _attention):
            monkeypatch.setattr(module, "saves_statistics", lambda *_: True)
    graph = check_derivative(ours.attention.default, *call, tolerance=1e-5)
    assert not saves or graph.find_nodes(op="call_function", target=ours.attention_with_statistics.default)


def test_the_derivatives_of_a_copy_and_of_cross_entropy():
    logits, labels, seed = r(7, 5).T.requires_grad_(), torch.randint(7, (5,)), r(5)
    graph = derivative_graph(
        ours.cross_entropy_rows.default, (logits, labels, 0.3, 0.1, False), {}, Form.PLANNED
    )
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=0.7)
    with torch.no_grad():
        results, gradients = torch.fx.GraphModule({}, graph)(logits, labels, seed, None, None)
    torch.testing.assert_close(
        (results[0], gradients[0]), (losses, *torch.autograd.grad(losses, logits, seed))
    )

    graph = derivative_graph(ours.dense_copy.default, (logits,), {}, Form.PLANNED)
    with torch.no_grad():
        assert torch.fx.GraphModule({}, graph)(logits, seed)[1] == [seed]


def test_an_ignored_row_gets_no_gradient():
    operands = r(3).requires_grad_(), torch.tensor([1, -100, 0]), torch.tensor([2.0, 3.0]).double()
    graph = derivative_graph(ours.weigh_labels.default, (*operands, 2, -100), {}, Form.PLANNED)
    with torch.no_grad():
        _, gradients = torch.fx.GraphModule({}, graph)(*operands, torch.tensor([1, torch.inf, 5]).double())
    assert gradients[0].tolist() == [3, 0, 10]


ROW_CALLS = {
    ours.linear.default: (r(2, 3, 5), r(4, 5), None),
    ours.layer_norm.default: (r(2, 3, 5), r(5), r(5), 1e-5),
}


def test_the_row_kernels_divide():
    assert [len(check_axis_rules(op, *args)) for op, args in ROW_CALLS.items()] == [4, 2]
    assert len(check_axis_rules(ours.linear.default, r(3, 5), r(4, 5), r(4))) == 2


def test_every_entry_has_a_case():
    steps = [*attention_steps(attention_call()), *loss_steps(r(3, 3))]
    assert _fused.RULES.keys() == {
        ours.attention.default,
        ours.dense_copy.default,
        *ROW_CALLS,
        *(op for op, _ in steps),
    }


def test_a_copy_divides_along_every_axis():
    assert len(check_axis_rules(ours.dense_copy.default, r(3, 1, 5).mT)) == 2
