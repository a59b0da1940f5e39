"""The tiled copy against `contiguous()`."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from snugfit_kernels import dense_copy
from snugfit_kernels._dense_copy.operator import copy_in_tiles


def sources(device):
    base = torch.randn(2, 67, 19, 131, device=device)
    yield from (base.permute(order) for order in itertools.permutations(range(4)) if order[0] != 2)
    yield base.bfloat16()[1:, 3:50:2].permute(0, 3, 1, 2)
    yield base.double()[0, :, :, 1:].mT
    yield (base > 0).mT[0]
    yield base[0, 0].T.expand(3, 131, 19)


@pytest.mark.parametrize("step", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_the_kernel_copies_exactly_in_the_interpreter(step, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # Triton reads it on import, so it gets a process of its own.
    cases = list(sources("cpu"))[::-step]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        copies = list(pool.map(copy_in_tiles, cases))
    assert sum(copy is not None for copy in copies) >= 12 // step
    for source, copy in zip(cases, copies, strict=True):
        assert copy is None or (copy.is_contiguous() and torch.equal(copy, source))


def test_any_tensor_is_copied(device):
    odd = [
        torch.ones((), device=device),
        torch.ones(0, 20, device=device).T,
        torch.ones(20, 20, device=device).cfloat().T,
    ]
    for source in (*sources(device), *odd):
        copy = dense_copy(source)
        assert copy.is_contiguous() and torch.equal(copy, source)
        assert not copy.numel() or copy.data_ptr() != source.data_ptr()
