"""Small models of libraries that snugfit knows nothing about. `nox -s libraries` installs them."""

import warnings
from dataclasses import dataclass

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit._errors import SnugfitWarning
from training_checks import assert_same_gradients

pytestmark = pytest.mark.slow
AMPLE = 1 << 40
TEXT = {"vocab_size": 2003, "hidden_size": 32, "intermediate_size": 384, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@dataclass
class Run:
    result: torch.Tensor
    gradients: dict
    peak_bytes: int
    warnings: str


def run(function, model, trains):
    model.zero_grad()
    torch.manual_seed(1)
    with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(trains):
        warnings.simplefilter("always")
        with snugfit.watch() as usage:
            result = function()
            if trains:
                result.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    said = " ".join(str(each.message) for each in caught if each.category is SnugfitWarning)
    return Run(result.detach(), gradients, usage.peak_bytes, said)


def check(function, model, trains, share, tolerance=1e-4):
    """With an ample budget, and twice with `share` of eager's measured peak. Returns snugfit's warnings."""
    expected, said = run(function, model, trains), ""
    for budget, calls in ((AMPLE, 1), (int(expected.peak_bytes * share), 2)):
        fitted = snugfit.fit(function, budget)
        for _ in range(calls):
            found = run(fitted, model, trains)
            assert type(found.result) is type(expected.result)
            assert_close(found.result, expected.result, rtol=tolerance, atol=tolerance)
            if trains:
                assert_same_gradients(found.gradients, expected.gradients, tolerance)
            assert found.peak_bytes <= budget
            said += found.warnings
    return said


def adapted(model, **options):
    """The adapters start random, as one that starts at zero hides errors."""
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


@both_modes
@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_peft_on_a_language_model(use_dora, trains):
    model = adapted(
        hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), target_modules="all-linear", use_dora=use_dora
    )
    tokens = torch.randint(2003, (2, 257))
    assert not check(lambda: model(input_ids=tokens, labels=tokens).loss, model.train(trains), trains, 0.4)


def llava():
    vision = hf.CLIPVisionConfig(
        hidden_size=32,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=32,
        patch_size=4,
    )
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_index=0)
    tokens = torch.randint(1, 2003, (2, 257)).index_fill(1, torch.arange(5, 69), 0)
    return hf.LlavaForConditionalGeneration(config), tokens, {"pixel_values": torch.randn(2, 3, 32, 32)}


def qwen_vl():
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
    text = TEXT | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": None}
    config = hf.Qwen2_5_VLConfig(
        vision_config=vision, text_config=text, image_token_id=0, vision_start_token_id=1
    )
    tokens = torch.randint(2, 2003, (2, 257)).index_fill(1, torch.arange(5, 21), 0)
    images = {"pixel_values": torch.randn(128, 96), "image_grid_thw": torch.tensor([[1, 8, 8]] * 2)}
    return (
        hf.Qwen2_5_VLForConditionalGeneration(config),
        tokens,
        images | {"mm_token_type_ids": (tokens == 0).int()},
    )


@both_modes
@pytest.mark.parametrize("make", [llava, qwen_vl])
def test_lora_on_a_vision_language_model(make, trains):
    model, tokens, images = make()
    model = adapted(model, target_modules="all-linear").train(trains)
    check(lambda: model(input_ids=tokens, labels=tokens, **images).loss, model, trains, 0.5)


@both_modes
@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_a_mixture_of_experts(experts, trains):
    """Some of its experts get no token."""
    config = hf.MixtralConfig(**TEXT, num_local_experts=6, experts_implementation=experts)
    model, tokens = hf.MixtralForCausalLM(config).train(trains), torch.randint(2, (2, 257))
    check(lambda: model(input_ids=tokens, labels=tokens).loss, model, trains, 0.6)


def gaussian_process(kind, x, y):
    """The model with its likelihood, and its objective."""
    gpytorch = pytest.importorskip("gpytorch")
    likelihood, variational = gpytorch.likelihoods.GaussianLikelihood(), gpytorch.variational

    class Process(gpytorch.models.ExactGP if kind == "exact" else gpytorch.models.ApproximateGP):
        def __init__(self):
            if kind == "exact":
                super().__init__(x, y, likelihood)
            else:
                distribution = variational.CholeskyVariationalDistribution(31)
                super().__init__(variational.VariationalStrategy(self, x[:31].clone(), distribution))
                self.likelihood = likelihood
            self.mean = gpytorch.means.ConstantMean()
            self.covariance = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=3))

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.covariance(x))

    model = Process().double()
    model(x)  # The first call initialises the variational distribution.
    if kind == "exact":
        return model, gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    return model, gpytorch.mlls.VariationalELBO(likelihood, model, len(y))


@both_modes
@pytest.mark.parametrize(("kind", "count"), [("exact", 211), ("variational", 2003)])
def test_gpytorch(kind, count, trains):
    x, new = torch.randn(2, count, 3, dtype=torch.float64)
    y = x.sum(1).sin()
    model, objective = gaussian_process(kind, x, y)

    def predict():
        model.train().eval()  # Drops the caches of the call before.
        found = model.likelihood(model(new))
        return torch.stack([found.mean, found.variance])

    check((lambda: -objective(model(x), y)) if trains else predict, model, trains, 1.3, 1e-7)


@both_modes
def test_nf4_weights_are_right_and_said_not_to_be_fitted(trains):
    quantization = pytest.importorskip("torchao.quantization")
    nf4 = pytest.importorskip(quantization.to_nf4.__module__)
    frozen = [nn.Parameter(nf4.to_nf4(torch.randn(rows, 128) / 11, 64, 16), False) for rows in (128, 128, 64)]
    adapter, x = nn.Linear(128, 128), torch.randn(509, 128)

    def loss():
        hidden = adapter(x)
        for weight in frozen:
            hidden = nf4.linear_nf4(hidden, weight).tanh()
        return hidden.square().mean()

    assert "NF4Tensor" in check(loss, adapter, trains, 2)


@both_modes
def test_a_meta_tensor_is_right_and_said_not_to_be_fitted(trains):
    monai = pytest.importorskip("monai")
    model = monai.networks.nets.UNet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=1)
    x, criterion = monai.data.MetaTensor(torch.randn(1, 1, 16, 16, 16)), monai.losses.DiceLoss(sigmoid=True)
    target = monai.data.MetaTensor(torch.rand(1, 2, 16, 16, 16).round())
    assert "MetaTensor" in check(lambda: criterion(model(x), target), model, trains, 2)
