import pytest
import torch

from snugfit_kernels.internal import checksums

CHANGES = """
from snugfit_kernels.internal import checksums
import torch

def sums():
    return checksums([(x.data_ptr(), x.nbytes) for x in tensors], tensors[0].device).tolist()

tensors = [torch.randn(size, device=device) for size in (4, 8192, 20_000, *[8] * 256, 8196)]
found, before = [], sums()
for at, change in [
    (0, lambda x: x),
    (1, lambda x: x[-1:].neg_()),
    (2, lambda x: x[5::8995].neg_()),
    (258, lambda x: x.copy_(x.roll(1))),
    (259, lambda x: x[-1:].copy_(x[-1:].nextafter(x[:1]))),
]:
    change(tensors[at])
    after = sums()
    found.append([place for place, pair in enumerate(zip(before, after)) if pair[0] != pair[1]])
    before = after
"""
EXPECTED = [[], [1], [2], [258], [259]]
RUN = "exec(text, names := {'device': device}) or names['found']"


def test_only_the_tensor_that_changes_has_another(interpreter):
    assert interpreter.submit(eval, RUN, {"text": CHANGES, "device": "cpu"}).result() == EXPECTED


@pytest.mark.gpu
def test_on_a_card():
    assert eval(RUN, {"text": CHANGES, "device": "cuda"}) == EXPECTED


def test_with_no_kernel_there_are_none():
    assert checksums([(torch.zeros(4).data_ptr(), 16)], torch.device("cpu")) is None
