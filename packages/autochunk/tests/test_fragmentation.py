"""The model of CUDA's caching allocator."""

import pytest
import torch

import snugfit
from snugfit._graph.devices import retargeted
from snugfit._registry import ask
from snugfit.plugin import Call
from snugfit_autochunk._plan.fragmentation import insert_releases, release_cache, reserved_bytes
from snugfit_autochunk._plan.inference import fit_inference
from snugfit_meta_prop._analysis.propagate import analyse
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


def pinning(x):
    """`kept` is cut from the first large segment, and two more of those are then alive beside it."""
    kept = x.flip(0).sum() * x[:6]
    return kept, x.flip(0).flip(1)


def test_a_plan_releases_the_cache_only_if_a_small_tensor_would_hold_a_large_segment():
    x = torch.empty(64, MIB, device="meta")
    for function, releases in ((pinning, {"flip", "mul"}), (steady, set())):
        captured = ask("snugfit_capture", call=Call(function, (x,), {})).graph
        graph, device = retargeted(captured, torch.device("cuda"))
        insert_releases(graph, analyse(graph, device), None)
        found = graph.find_nodes(op="call_function", target=release_cache)
        assert {node.next.target.overloadpacket.__name__ for node in found} == releases


@pytest.mark.gpu
@pytest.mark.parametrize("generates", [False, True])
@torch.no_grad()
def test_the_smallest_plan_runs_call_after_call_on_a_card_with_little_more(generates, monkeypatch):
    if not generates:
        monkeypatch.setattr("snugfit_autochunk._plan.fusing._LEAST_SECONDS", float("inf"))
    model = Evoformer().to("cuda", torch.bfloat16).eval()
    inputs = [
        torch.randn(1, *each, device="cuda").bfloat16() for each in ((128, 1500, 256), (1500, 1500, 128))
    ]
    fitted = snugfit.fit(model, "1300MiB")
    assert ("fused_" if generates else "release_cache") in fitted.plan(*inputs).code
    expected = fitted(*inputs)[0].cpu()
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 1.15 * 1300 * MIB
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        assert all(torch.equal(fitted(*inputs)[0].cpu(), expected) for _ in range(3))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@torch.no_grad()
def test_a_tighter_budget_never_gets_a_larger_plan_on_cuda():
    with torch.device("meta"):
        model = Evoformer().bfloat16().eval()
        inputs = torch.empty(1, 300, 800, 256).bfloat16(), torch.empty(1, 800, 800, 128).bfloat16()
    graph, device = retargeted(
        ask("snugfit_capture", call=Call(model, inputs, {})).graph, torch.device("cuda")
    )
    budgets = (780, 940, 1020, 1500)
    peaks = [fit_inference(graph, size * MIB, device, True, False).peak_bytes for size in budgets]
    assert peaks == sorted(peaks) and peaks[0] < peaks[-1]
