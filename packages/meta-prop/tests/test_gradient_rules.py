"""The rules of the operators in autograd's formulas, against the numeric oracle."""

import pytest
import torch

from derivative_checks import NORMS, WINDOWS, filed, is_for_gradients
from snugfit.plugin import check_axis_rules
from snugfit_kernels.internal import ATTENTION_GRADIENTS, RECURRENT_GRADIENTS
from snugfit_meta_prop._tables.axes import RULES
from snugfit_meta_prop._tables.operators import CPU_FLASH, CPU_FLASH_BACKWARD

aten = torch.ops.aten
torch.manual_seed(0)


def r(*shape):
    return torch.randn(shape, dtype=torch.float64)


def i(high, *shape):
    return torch.randint(high, shape)


def case(op, axes, *args, **kwargs):
    return pytest.param(op, axes, args, kwargs, id=str(op))


def flash(heads, mask, is_causal, forward_axes, backward_axes):
    operands = r(3, 6, 7, 4), r(3, heads, 9, 4), r(3, heads, 9, 4)
    results = CPU_FLASH(*operands, 0.0, is_causal, attn_mask=mask)
    backward = r(3, 6, 7, 4), *operands, *results, 0.0, is_causal
    return [
        case(CPU_FLASH, forward_axes, *operands, 0.0, is_causal, attn_mask=mask),
        case(CPU_FLASH_BACKWARD, backward_axes, *backward, attn_mask=mask),
    ]


def gru(of_weights):
    weights = [r(12, 6), r(12, 4), r(12), r(12)]
    operands = r(7, 5, 6), [r(1, 5, 4)], weights, [r(7, 5, 4), r(1, 5, 4)]
    return case(RECURRENT_GRADIENTS, 1, *operands, of_weights, "gru", True, 1, False)


# The second field is how many axes the rule must find.
CASES = [
    case(aten._softmax_backward_data.default, 2, r(3, 3, 5), r(3, 3, 5), 1, torch.float64),
    case(aten._log_softmax_backward_data.default, 2, r(3, 5, 5), r(3, 5, 5), -1, torch.float64),
    case(torch.ops.snugfit.padded_linear.default, 4, r(2, 3, 5), r(11, 5), None),
    case(torch.ops.snugfit.padded_linear.default, 2, r(3, 5), r(11, 5), r(11)),
    case(aten._safe_softmax.default, 1, r(5, 5), -1),
    case(aten.glu_backward.default, 1, r(6, 3), r(6, 6), -1),
    case(aten.slice_scatter.default, 2, r(5, 5, 5), r(5, 2, 5), -2, 1, 5, 2),
    case(aten.select_scatter.default, 2, r(5, 5, 5), r(5, 5), -2, 3),
    case(aten.slice_backward.default, 2, r(5, 2, 5), [5, 5, 5], -2, 1, 5, 2),
    case(aten.select_backward.default, 2, r(5, 5), [5, 5, 5], -2, 3),
    case(aten.mse_loss_backward.default, 2, r(5, 7), r(5, 7), r(5, 7), 0),
    case(aten.mse_loss_backward.default, 0, r(), r(5, 7), r(5, 7), 1),
    case(aten.smooth_l1_loss_backward.default, 2, r(5, 7), r(5, 7), r(5, 7), 0, 0.5),
    case(aten.huber_loss_backward.default, 2, r(5, 7), r(5, 7), r(5, 7), 0, 0.5),
    case(aten.binary_cross_entropy_backward.default, 2, r(5, 7), r(5, 7).sigmoid(), r(5, 7), r(7), 0),
    case(aten._prelu_kernel_backward.default, 3, r(5, 5, 5), r(5, 5, 5), r(1, 5, 1)),
    case(aten.index_add.default, 3, r(5, 5, 5), 1, i(5, 7), r(5, 7, 5), alpha=2),
    case(aten.index_add.default, 1, i(9, 5), 0, i(5, 7), i(9, 7)),
    case(aten.index_put.default, 3, r(9, 7), [i(18, 5) - 9, i(7, 5)], r(5), True),
    case(aten.index_put.default, 3, r(9, 3, 7), [torch.arange(5), None, i(7, 5)], r(3)),
    case(aten.index_put.default, 3, r(3, 5, 7), [None, r(5) > 0], r()),
    case(aten.diagonal_backward.default, 2, r(3, 5), [5, 7, 3], 1, 0, 1),
    case(
        aten.upsample_bilinear2d_backward.default, 4, r(2, 3, 11, 9), [11, 9], [2, 3, 5, 3], False, 2.3, 3.0
    ),
    case(aten.upsample_bicubic2d_backward.default, 3, r(2, 3, 11, 4), [11, 4], [2, 3, 5, 7], True),
    case(aten.index_put.default, 6, r(3, 5, 5, 3), [None, i(5, 3, 1), i(5, 3)], r(3, 3, 3, 3), True),
    case(aten.index_put.default, 5, r(3, 5, 3, 5), [None, i(5, 3), None, i(5, 3)], r(3, 3, 3), True),
    case(aten.index_put.default, 2, r(3, 5, 3), [None, torch.arange(3)], r(3)),
    case(aten.index_put.default, 0, r(5, 5), [r(5) > 0], r(5)),
    case(aten.embedding_dense_backward.default, 3, r(5, 5, 5), i(5, 5, 5), 5, 2, False),
    case(aten.embedding_dense_backward.default, 1, r(5, 5), i(3, 5), 5, -1, True),
    *flash(6, r(7, 9), False, 3, 2),
    *flash(2, r(1, 6, 1, 9), False, 3, 1),
    *flash(6, None, True, 2, 2),
    case(ATTENTION_GRADIENTS, 2, *r(2, 3, 2, 2, 7, 4), *r(2, 3, 2, 7, 4), True, None),
    gru(of_weights=False),
    gru(of_weights=True),
]


@pytest.mark.parametrize(("op", "axes", "args", "kwargs"), CASES)
def test_pieces_make_the_whole(op, axes, args, kwargs):
    assert len(check_axis_rules(op, *args, **kwargs)) == axes


def test_every_rule_has_a_case():
    own = set(filter(is_for_gradients, RULES)) - filed(RULES, *NORMS, *WINDOWS, "dropout")
    assert own <= {each.values[0] for each in CASES}
