"""keyed_mask against its twin, and its statistics."""

import pytest
import torch

from snugfit_kernels._gradients.keyed_mask import keyed_mask_twin

keyed_mask = torch.ops.snugfit.keyed_mask.default


def keys(*shape):
    return torch.randint(-(2**63), 2**63 - 1, shape)


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_it_equals_its_twin(p, run):
    pairs = [
        (keys(), keys()),
        (keys(0, 1), keys(5)),
        (keys(3, 41, 1), keys(307)),
        (keys(7, 5).T, keys(2, 1, 14)[..., ::2]),
        (keys(1), keys(33_003)),
    ]
    for rows, columns in pairs:
        mask = run(keyed_mask, rows.to(run.device), columns.to(run.device), p)
        assert mask.is_contiguous() and torch.equal(mask.cpu(), keyed_mask_twin(rows, columns, p))
        assert p == 0.3 or (mask == (p == 0)).all()


@pytest.mark.parametrize("p", [0.1, 0.5])
@pytest.mark.parametrize("counted", [False, True])
def test_elements_are_independent(p, counted):
    torch.manual_seed(0)
    size = 1024
    steps = torch.arange(size)
    rows, columns = (steps[:, None] * size, steps) if counted else (keys(size, 1), keys(size))
    z = (keyed_mask(rows, columns, p).float() - (1 - p)) / (p * (1 - p)) ** 0.5
    beside, below = z[:, 1:] * z[:, :-1], z[1:] * z[:-1]
    for product in (z, beside, below, beside[1:] * beside[:-1]):
        assert abs(product.mean()) < 4.5 / size
    for lines in (z, z.T):
        assert abs(lines.sum(1).var() / size - 1) < 0.2
        # Their variance is the mean over all 2 × 2 rectangles.
        correlations = (lines @ lines.T / size**0.5)[steps[:, None] < steps]
        assert abs(correlations.var() - 1) < 0.03 and correlations.abs().max() < 6.5


def test_bad_operands_are_named():
    with pytest.raises(TypeError, match="int64 keys"):
        keyed_mask(keys(3).int(), keys(3), 0.5)
    with pytest.raises(ValueError, match="between 0 and 1"):
        keyed_mask(keys(3), keys(3), 1.5)
