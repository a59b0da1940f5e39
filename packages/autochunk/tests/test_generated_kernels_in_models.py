"""Whole models, with a generated kernel for all that can be one. Only a card shows its assembler's faults."""

import pytest
import torch

import snugfit

from .generating import kernels_in, prefer_kernels

QUICK = "transformers gptj", "timm eva02_tiny_patch14_224"
OTHERS = (
    *(f"transformers {each}" for each in ("bloom", "deberta-v2", "gemma2", "qwen3_moe", "t5")),
    *(f"timm {each}" for each in ("swin_tiny_patch4_window7_224", "test_convnext", "test_nfnet")),
    *(f"diffusers {each}" for each in ("AutoencoderKL", "UNet2DModel", "WanTransformer3DModel")),
)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)])
def test_a_step_under_autocast_is_as_near_to_float32_as_eager(name, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks.architectures.sweep import ZOO, error_of, measured

    prefer_kernels(monkeypatch.setattr)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, forward = ZOO[name]()
    for weight in model.cuda().eval().parameters():
        weight.data += 0.02 * torch.randn_like(weight)

    def loss():
        return forward().float().sin().mean()

    def in_half():
        with torch.autocast("cuda", torch.bfloat16):
            return loss()

    exact, (eager, peak) = measured(loss, model, True)[0], measured(in_half, model, True)
    fitted = snugfit.fit(in_half, budget := int(0.7 * peak))
    found, peak = measured(fitted, model, True)
    assert error_of(found, exact) <= 2 * error_of(eager, exact) + torch.finfo(torch.bfloat16).eps / 4
    assert peak <= budget and kernels_in(fitted.plan().code)
