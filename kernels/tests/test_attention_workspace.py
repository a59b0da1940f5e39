"""attention_workspace against what the allocators see."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from snugfit_kernels import attention, attention_workspace

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def predict(call, device_type, **options):
    def like(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    query, key, value, biases, keep = call[:5]
    biases, keep = list(map(like, biases)), None if keep is None else like(keep)
    return attention_workspace(like(query), like(key), like(value), biases, keep, device_type, **options)


def measure_on_cpu(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = attention(*call)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) - result.untyped_storage().nbytes()


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("dtype", "threads"),
    [(torch.float32, 3), *((dtype, 1) for dtype in DTYPES)],
    indirect=["threads"],
    ids=str,
)
def test_cpu_workspace_is_a_tight_bound(case, maker, dtype, threads):
    call = case(maker(dtype, "cpu"))
    measured, predicted = measure_on_cpu(call), predict(call, "cpu", fill=call[5])
    assert measured <= predicted <= predict(call, "cpu")
    # With AMX the kernel decides for itself whether to repack half-precision keys and values.
    if dtype.itemsize > 2 or not torch.cpu._is_amx_tile_supported():
        assert predicted <= 1.1 * measured + 1024


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cuda_workspace_is_a_tight_bound(case, maker, dtype):
    call = case(maker(dtype, "cuda"))
    attention(*call)  # cuBLAS takes its workspace once
    # The allocator may hand out a larger cached block; what was asked of it does not depend on history.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = attention(*call)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    measured = peak - before - result.untyped_storage().nbytes()
    assert measured <= predict(call, "cuda") <= measured + 8 * 512


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_workspace_is_far_below_the_scores(dtype, device_type, threads):
    x = meta(1, 1024, 1024, 4, 32, dtype=dtype).transpose(-2, -3)
    biases = [meta(1, 1024, 1, 1, 1024, dtype=dtype), meta(1024, 1024, 4, dtype=dtype).permute(2, 0, 1)]
    keep = meta(1024, 1024, dtype=torch.bool)
    assert attention_workspace(x, x, x, biases, keep, device_type) <= 64 * 2**20


def test_only_a_strided_pair_bias_is_copied_on_cuda():
    pytest.importorskip("triton")
    x, pair = meta(50, 800, 4, 32).transpose(1, 2), meta(800, 800, 4).permute(2, 0, 1)
    assert attention_workspace(x, x, x, [pair], None, "cuda") == pair.numel() * 4
    assert attention_workspace(x, x, x, [pair.contiguous()], None, "cuda") == 0
