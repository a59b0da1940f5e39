"""Every model of the suite in training mode, dropout and all, at a third of eager's activation peak."""

import pytest
import torch

import snugfit
from model_suite import SUITE, build, for_training, train
from training_checks import assert_same_gradients, split_dropouts

# With random weights, rounding flips ReLUs and maxima, and so moves whole gradients. Eager's float32 is
# itself 2.3% from float64 for ResNet-50, and ours is 2.0%. For the U-Net it is up to 0.13%, and ours 0.05%.
# The tests in float64 are the close check.
TOLERANCES = {"ResNet-50": 5e-2, "3-D U-Net": 3e-3}
SLOW = {"GPT-2, eager attention", "Llama, KV cache", "Gemma 2", "BERT", "DeBERTa-v2", "T5", "Swin"}
SLOW |= {"ConvNeXt", "ResNet-50", "diffusers VAE", "diffusers UNet", "nn.TransformerEncoder", "SAM's encoder"}


def check(case, device, tolerance):
    if device == "cuda":  # Libraries take their workspaces once.
        train(case, device)
    eager = train(case, device)
    with torch.no_grad():
        arguments = case.arguments()
    estimate = snugfit.estimate(for_training(case)[0], *arguments)
    assert eager.peak_bytes <= estimate.peak_bytes <= 1.35 * eager.peak_bytes
    fitted = train(case, device, eager.peak_bytes // 3)
    assert fitted.peak_bytes <= fitted.planned_bytes <= eager.peak_bytes // 3
    # The CPU can draw eager's mask alone. CUDA needs the dropout's whole input and result beside it.
    assert device == "cuda" or not fitted.splits_dropout
    if fitted.splits_dropout:
        with split_dropouts():
            eager = train(case, device)
    torch.testing.assert_close(fitted.tensors[0], eager.tensors[0], rtol=tolerance / 10, atol=1e-7)
    assert_same_gradients(*(dict(enumerate(run.tensors[1:])) for run in (fitted, eager)), tolerance)


@pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in SUITE])
def test_the_loss_and_every_gradient_match_within_the_budget(name, device, monkeypatch):
    if name in TOLERANCES:  # TF32 would flip so many that no gradient could be compared.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # CUDA convolves float32 in TF32 by default, and pieces get other kernels than the whole.
    check(build(name, device), device, max(TOLERANCES.get(name, 1e-4), 1e-2 * (device == "cuda")))


def test_resnet_in_float64(device):
    case = build("ResNet-50", device)
    case.model.double().fc = torch.nn.Identity()
    case.model.layer3 = case.model.layer4 = torch.nn.Identity()
    case.args = (case.args[0][..., ::3, ::3].double(),)
    check(case, device, 1e-9)


def test_unet_in_float64(device):
    case = build("3-D U-Net", device)
    case.model.double()
    case.args = (case.args[0][..., :24, :12].double(),)
    check(case, device, 1e-9)
