"""The derivatives of Fourier transforms against autograd, with lengths that pad and that cut."""

import itertools

import pytest
import torch

from derivative_checks import check_derivative, filed
from snugfit_meta_prop._tables.derivatives import DERIVATIVES

ARGUMENTS = {
    "": [(), (8, 1), (3, 0), (12,), (7,)],
    "2": [(), ([4, 9],), ([7, -1], [2, 0])],
    "n": [(), ([3, 8],), (None, [1]), ([9, 4], [-1, 0])],
}


@pytest.mark.parametrize("op", sorted(filed(DERIVATIVES, "fourier"), key=str), ids=str)
def test_it_matches_autograd(op):
    name = op.overloadpacket.__name__
    rank = name.removeprefix(name.rstrip("2n"))
    dtypes = [torch.float64] * ("irfft" not in name) + [torch.complex128] * ("_rfft" not in name)
    for dtype, arguments, norm in itertools.product(dtypes, ARGUMENTS[rank], (None, "ortho", "forward")):
        if torch.__version__ < "2.12" and (name, arguments) == ("fft_irfft2", ([7, -1], [2, 0])):
            continue  # Torch's own meta kernel raises, so such a call is a gap and gets no derivative.
        signal = torch.randn(5, 6, 7, dtype=dtype, requires_grad=True)
        graph = check_derivative(op, signal, *arguments, norm=norm, is_taped_in_eager="rfft" in name)
        assert any(node.target is torch.ops.aten.constant_pad_nd.default for node in graph.nodes)
