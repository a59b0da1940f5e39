"""The model of CUDA's caching allocator."""

import pytest
import torch

from snugfit._graph.devices import retargeted
from snugfit._registry import ask
from snugfit.plugin import Call
from snugfit_autochunk._fit_graph import fit_graph
from snugfit_autochunk._fragmentation import reserved_bytes
from snugfit_autochunk._hooks import analyse
from snugfit_models import Evoformer

MIB = 2**20


def growing(x):
    """Each tensor is larger than any segment that has been freed."""
    for _ in range(4):
        x = torch.cat([x, x[: 12 * MIB]])
    return x


def steady(x):
    for _ in range(4):
        x = x.flip(0)
    return x


def predicted(function, x):
    graph, device = retargeted(
        ask("snugfit_capture", call=Call(function, (x,), {})).graph, torch.device("cuda")
    )
    return reserved_bytes(graph, analyse(graph, device))


def test_freed_segments_serve_only_requests_that_fit_them():
    x = torch.empty(12 * MIB, dtype=torch.uint8, device="meta")
    assert predicted(growing, x) == (24 + 36 + 48 + 60) * MIB
    assert predicted(steady, x) == 24 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("function", [growing, steady])
def test_it_agrees_with_the_real_allocator(function):
    x = torch.zeros(12 * MIB, dtype=torch.uint8, device="cuda")
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        before = torch.cuda.memory_reserved()
        function(x)
        assert torch.cuda.memory_reserved() - before == predicted(function, x)


@torch.no_grad()
def test_a_tighter_budget_never_gets_a_larger_plan_on_cuda():
    with torch.device("meta"):
        model = Evoformer().bfloat16().eval()
        inputs = torch.empty(1, 300, 800, 256).bfloat16(), torch.empty(1, 800, 800, 128).bfloat16()
    graph, device = retargeted(
        ask("snugfit_capture", call=Call(model, inputs, {})).graph, torch.device("cuda")
    )
    budgets = (780, 940, 1020, 1500)
    peaks = [fit_graph(graph, device, size * MIB, True, False, None).peak_bytes for size in budgets]
    assert peaks == sorted(peaks) and peaks[0] < peaks[-1]
