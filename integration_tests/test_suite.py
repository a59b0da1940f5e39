"""Every model of the suite at its smallest budget, and half-way from there to eager."""

import pytest
import torch

import snugfit
from model_suite import SUITE, build, run

# Each norm needs statistics of a whole full-size image, so that image and the skip around it must be kept.
ABOVE_A_THIRD = {"diffusers VAE": 0.5}
SLOW = {"GPT-2, sdpa", "Gemma 2", "T5", "SAM's encoder", "Swin", "ConvNeXt", "ResNet-50", "diffusers UNet"}
SLOW |= {"nearest neighbours, by cdist", "contrastive loss", "BERT", "Llama, padding mask"}


def relative_error(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in SUITE])
@torch.no_grad()
def test_it_matches_eager_within_the_budget(name, device):
    case = build(name, device)
    eager = run(case, device)
    estimate = snugfit.estimate(case.entry(), *case.arguments())
    assert eager.peak_bytes <= estimate.peak_bytes <= 1.1 * eager.peak_bytes

    smallest = run(case, device, "min")
    minimum = smallest.planned_bytes
    assert minimum <= ABOVE_A_THIRD.get(name, 1 / 3) * eager.peak_bytes
    half_way = (minimum + eager.peak_bytes) // 2
    # CUDA convolves float32 in TF32 by default, and pieces get other kernels than the whole.
    tolerance = 2e-3 if device == "cuda" else 1e-5
    for fitted, limit in ((smallest, minimum), (run(case, device, half_way), half_way)):
        assert fitted.peak_bytes <= limit
        for ours, theirs in zip(fitted.tensors, eager.tensors, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert relative_error(ours, theirs) <= tolerance
