"""Small models of other people's libraries. `nox -s libraries` installs those that the slow tests need."""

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

pytestmark = pytest.mark.filterwarnings("ignore:The budget is unverified")
slow = pytest.mark.slow
AMPLE, THIRD = 1 << 40, 1 / 3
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


def run(function, model, trains):
    model.zero_grad()
    torch.manual_seed(1)
    with torch.set_grad_enabled(trains), snugfit.watch() as usage:
        result = function()
        if trains:
            result.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return Run(result.detach(), gradients, usage.peak_bytes)


def check(function, model, trains, share, tolerance=1e-4):
    """With an ample budget, and twice with `share` of eager's measured peak.

    Returns the plan if it is then unverified. A first call may run in parts, to learn what Python reads.
    """
    expected = run(function, model, trains)
    for budget, calls in ((AMPLE, 1), (int(expected.peak_bytes * share), 2)):
        fitted = snugfit.fit(function, budget)
        for _ in range(calls):
            found = run(fitted, model, trains)
            assert type(found.result) is type(expected.result)
            assert_close(found.result, expected.result, rtol=tolerance, atol=tolerance)
            if trains:
                assert_same_gradients(found.gradients, expected.gradients, tolerance)
            assert found.peak_bytes <= budget
    model.zero_grad()
    with torch.set_grad_enabled(trains):
        plan = fitted.plan()
    return "" if plan.verified else str(plan)


def adapted(model, **options):
    """The adapters start random, as one that starts at zero hides errors."""
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


both_modes = pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])


@slow
@both_modes
@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_peft_on_a_language_model(use_dora, trains):
    model = adapted(
        hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), target_modules="all-linear", use_dora=use_dora
    )
    tokens = torch.randint(2003, (2, 257))
    assert not check(lambda: model(input_ids=tokens, labels=tokens).loss, model.train(trains), trains, THIRD)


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


@slow
@both_modes
@pytest.mark.parametrize("make", [llava, qwen_vl])
def test_lora_on_a_vision_language_model(make, trains):
    model, tokens, images = make()
    model = adapted(model, target_modules="all-linear").train(trains)
    assert not check(lambda: model(input_ids=tokens, labels=tokens, **images).loss, model, trains, THIRD)


@slow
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


@slow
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


@slow
def test_a_variational_gaussian_process_trains_in_a_third():
    x = torch.randn(20_011, 3, dtype=torch.float64)
    y = x.sum(1).sin()
    model, objective = gaussian_process("variational", x, y)
    assert not check(lambda: -objective(model(x), y), model, True, THIRD, 1e-7)


def language_step(model, trains=True):
    tokens = torch.randint(2003, (2, 257))
    return check(lambda: model(input_ids=tokens, labels=tokens).loss, model.train(), trains, THIRD)


@pytest.mark.parametrize(("twice", "trains"), [(True, True), pytest.param(False, False, marks=slow)])
def test_qlora_by_bitsandbytes(twice, trains, tmp_path):
    """With the model's own checkpoints off, which would leave the plain peak little to give."""
    pytest.importorskip("bitsandbytes")
    hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"hidden_size": 64})).save_pretrained(tmp_path)
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": twice}
    model = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map="cpu", quantization_config=hf.BitsAndBytesConfig(**options)
    )
    assert not language_step(adapted(model, target_modules="all-linear"), trains)


@slow
@both_modes
@pytest.mark.parametrize("kind", ["Int8WeightOnlyConfig", "nf4"])
def test_qlora_by_torchao(kind, trains):
    quantization = pytest.importorskip("torchao.quantization")
    model = adapted(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), target_modules="all-linear")
    bases = [each for name, each in model.named_modules() if name.endswith("base_layer")]
    for layer in bases:
        if kind == "nf4":
            layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach(), 32, 16), False)
        else:
            quantization.quantize_(layer, getattr(quantization, kind)())
        assert type(layer.weight) is not nn.Parameter
    assert not language_step(model, trains)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=slow)], ids=["inference", "training"])
def test_monai(trains):
    monai = pytest.importorskip("monai")
    model = monai.networks.nets.UNet(3, 1, 5, channels=(8, 16), strides=(2,), num_res_units=1)
    criterion = monai.losses.DiceCELoss(softmax=True, to_onehot_y=True)
    scans = [monai.data.MetaTensor(torch.randn(1, 32, 32, 32), torch.eye(4) * (at + 1)) for at in range(4)]
    x, target = (
        monai.data.list_data_collate(scans),
        monai.data.MetaTensor(torch.randint(5, (4, 1, 32, 32, 32))),
    )
    assert not check(lambda: criterion(model(x), target), model, trains, THIRD, 1e-3)
    with torch.no_grad():
        found, expected = snugfit.fit(model, "min")(x), model(x)
    assert_close(found, expected)
    assert_close(found.affine, expected.affine)
    assert (type(found), found.is_batch, found.meta.keys()) == (type(x), True, expected.meta.keys())


@pytest.mark.parametrize(
    "kind", ["EdgeConv", *(pytest.param(x, marks=slow) for x in ("GCNConv", "GATv2Conv"))]
)
def test_pytorch_geometric(kind):
    geometric = pytest.importorskip("torch_geometric")

    def layer():
        mlp = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 32))
        return (
            geometric.nn.EdgeConv(mlp, "mean") if kind == "EdgeConv" else getattr(geometric.nn, kind)(32, 32)
        )

    model, x = nn.ModuleList([layer(), layer()]), torch.randn(211, 32)
    edges = geometric.EdgeIndex(torch.randint(211, (2, 20_011)), sparse_size=(211, 211))

    def loss():
        return model[1](model[0](x, edges).tanh(), edges).square().mean()

    assert not check(loss, model, True, THIRD)


@slow
def test_mace_on_forces():
    with torch.serialization.safe_globals([slice]):
        modules, o3 = pytest.importorskip("mace.modules"), pytest.importorskip("e3nn.o3")
    block = modules.interaction_classes["RealAgnosticResidualInteractionBlock"]
    model = modules.MACE(
        *(4.0, 8, 5, 2, block, block, 2, 2, o3.Irreps("16x0e + 16x1o"), o3.Irreps("16x0e")),
        *(torch.tensor([1.0, 3.0]).numpy(), 30.0, [1, 8], 2, torch.nn.functional.silu),
    )
    positions = torch.rand(120, 3) * 8
    edges = (
        ((torch.cdist(positions, positions) < 4) & ~torch.eye(120, dtype=torch.bool)).nonzero().T.contiguous()
    )
    data = {
        "node_attrs": torch.eye(2)[torch.randint(2, (120,))],
        "edge_index": edges,
        **dict.fromkeys(("shifts", "unit_shifts"), torch.zeros(edges.shape[1], 3)),
        "cell": torch.zeros(3, 3),
        "batch": torch.zeros(120, dtype=torch.long),
        "ptr": torch.tensor([0, 120]),
    }

    def loss():
        found = model(data | {"positions": positions.clone()}, training=True)
        return found["forces"].square().mean() + found["energy"].square().mean() * 1e-4

    assert not check(loss, model, True, THIRD, 1e-3)


@slow
@both_modes
def test_boltz(trains):
    pairformer = pytest.importorskip("boltz.model.layers.pairformer")
    model = pairformer.PairformerModule(32, 16, 2, 2, 0.0, 8, 2, v2=True).train(trains)
    for weight in model.parameters():  # Many start at zero.
        nn.init.normal_(weight, std=0.2)
    inputs = torch.randn(1, 61, 32), torch.randn(1, 61, 61, 16), torch.ones(1, 61), torch.ones(1, 61, 61)
    assert not check(lambda: sum(x.square().mean() for x in model(*inputs)), model, trains, THIRD)


def trainer_for(kind, model, folder):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(30_011)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1", pad_token="w2")

    def text(start, count):
        return "".join(f" w{start + 7 * at}" for at in range(count))

    options = {"per_device_train_batch_size": 4, "max_steps": 1, "use_cpu": True, "bf16": False}
    options |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "gradient_checkpointing": False}
    options |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    rows, more = [{"prompt": text(at, 9)} for at in range(3, 7)], {}
    if kind == "SFT":
        rows = [{"text": text(at, 140 + at)} for at in range(3, 7)]
    elif kind == "DPO":
        rows = [x | {"chosen": text(9, 70 + at), "rejected": text(5, 60)} for at, x in enumerate(rows)]
        torch.manual_seed(2)
        more = {"ref_model": hf.LlamaForCausalLM(model.config)}
        options |= {"precompute_ref_log_probs": True}
    else:
        options |= {"num_generations": 2, "max_completion_length": 140}
        more = {"reward_funcs": lambda completions, **_: [float(each.count("7")) for each in completions]}
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder), **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **more,
    )


@slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl(kind, tmp_path):
    """One step of plain gradient descent, so that the weights move by their gradients."""

    def step(wrap):
        torch.manual_seed(0)
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT | {"vocab_size": 30_011}))
        before = {name: each.detach().clone() for name, each in model.named_parameters()}
        trainer = trainer_for(kind, wrap(model), tmp_path)
        with warnings.catch_warnings(), snugfit.watch() as usage:
            warnings.simplefilter("error", SnugfitWarning)
            warnings.filterwarnings("ignore", ".*what generate.. allocates between modules")
            trainer.train()
        return {
            name: before[name] - each.detach() for name, each in model.named_parameters()
        }, usage.peak_bytes

    expected, plain = step(lambda model: model)
    found, peak = step(lambda model: snugfit.fit(model, int(plain * 0.3)))
    assert_same_gradients(found, expected, 1e-3)
    assert peak <= plain * THIRD
