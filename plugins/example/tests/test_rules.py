import pytest
import torch

from snugfit.plugin import check_axis_rules
from snugfit_example.nn import manhattan


@pytest.mark.parametrize(("rows", "columns"), [(7, 5), (3, 3), (1, 2)])
def test_the_pieces_make_the_whole(rows, columns):
    points, centres = (torch.randn(size, 3, dtype=torch.float64) for size in (rows, columns))
    torch.testing.assert_close(manhattan(points, centres), torch.cdist(points, centres, p=1))
    assert len(check_axis_rules(torch.ops.snugfit_example.manhattan.default, points, centres)) == 3
