import copy

import pytest
import torch
from torch import nn

import snugfit

pytestmark = pytest.mark.usefixtures("inference")

MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)), (1009, 8)),
    "pairs": (lambda: lambda x: (x[:, None] - x).square().sum(-1).topk(3).values, (301, 8)),
    "norm": (lambda: nn.Sequential(nn.LayerNorm(64), nn.Softmax(-1), nn.Linear(64, 64)), (7, 601, 64)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_peak_is_within_a_tenth_of_measured(name, device):
    build, shape = MODELS[name]
    with torch.device(device):  # On CUDA the estimate allows each large block 1 MiB more.
        model, x = build(), torch.randn(shape[0] * (1 if device == "cpu" else 32), *shape[1:])
    model(x)
    with snugfit.watch(device=device) as usage:
        model(x)
    assert usage.peak_bytes <= snugfit.estimate(model, (x,)).peak_bytes <= 1.1 * usage.peak_bytes


def test_parameters_work_and_the_table(wide):
    estimate = snugfit.estimate(wide, (torch.randn(1009, 8),))
    assert estimate.parameter_bytes == 4 * (2 * 8 * 512 + 512 + 8)
    assert estimate.flops == pytest.approx(2 * 2 * 1009 * 8 * 512, rel=0.1)
    assert estimate.verified
    assert "float32[1009, 512]" in repr(estimate)


def test_a_meta_model_gives_the_figures_of_a_real_one(wide):
    x, meta = torch.randn(1009, 8), copy.deepcopy(wide).to("meta")
    assert snugfit.estimate(meta, (x.to("meta"),)) == snugfit.estimate(wide, (x,))
    assert type(meta.up.weight) is nn.Parameter


def test_a_terabyte_call_on_an_absent_gpu_allocates_nothing(wide):
    with snugfit.watch("64KiB"):
        estimate = snugfit.estimate(wide, (torch.empty(1 << 28, 8, device="meta"),), device="cuda")
    assert estimate.peak_bytes == pytest.approx(2 * (1 << 28) * 512 * 4, rel=0.02)
    assert "cuda" in repr(estimate)


def test_what_cannot_be_traced_is_reported(wide):
    with pytest.warns(UserWarning, match="incomplete.*nonzero"):
        assert not snugfit.estimate(lambda x: wide(x).nonzero(), (torch.randn(9, 8),)).verified
    with pytest.raises(snugfit.SnugfitError, match="cannot be estimated"):
        snugfit.estimate(wide, ())
    with pytest.raises(TypeError, match="kwargs"):
        snugfit.estimate(wide, {"x": torch.randn(9, 8)})
