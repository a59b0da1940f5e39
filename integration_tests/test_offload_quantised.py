"""Frozen quantised weights stream as they are stored, and give what the plain model gives."""

import copy
import gc

import pytest
import torch
from torch import nn, optim
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import snugfit
from offload_models import Lora, engine_of
from real_ranks import on_ranks
from snugfit import BudgetError, SnugfitError
from snugfit.internal.memory import plain_tensors
from snugfit_elixir_chunk import load_training_state, save_training_state

bnb = pytest.importorskip("bitsandbytes")
slow = pytest.mark.slow
WIDTH = 128
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


def four_bit(layer, **options):
    new = bnb.nn.Linear4bit(layer.in_features, layer.out_features, **options)
    new.load_state_dict(layer.state_dict())
    return new.to("cpu")


def eight_bit(layer):
    new = bnb.nn.Linear8bitLt(layer.in_features, layer.out_features, has_fp16_weights=False)
    new.load_state_dict(layer.state_dict())
    return new.to("cpu")


def by_torchao(layer, config):
    quantization = pytest.importorskip("torchao.quantization")
    if config == "nf4":
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight.detach(), 32, 16), False)
    else:
        quantization.quantize_(layer, getattr(quantization, config)())
    return layer


class Packed(torch.Tensor):
    """A wrapper of codes, which may be a wrapper too. Its kernel wants them stored by column."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, shape, stride):
        return Packed(**tensors)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        own = args[0]
        if func is torch.ops.aten.detach.default:
            return cls(own.codes.detach(), own.scale.detach())
        if func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to):
            return cls(own.codes.to(kwargs["device"]), own.scale.to(kwargs["device"]))
        assert func is torch.ops.aten.mul.Tensor and (type(own.codes) is cls or own.codes.stride(0) == 1)
        return (own.codes * 1) * own.scale * args[1]


class Unpacking(nn.Module):
    def __init__(self, layer, pack):
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight = nn.Parameter(pack(layer.weight.detach()), False)

    def forward(self, x):
        return x @ (self.weight * 1 if isinstance(self.weight, Packed) else self.weight.to(x.dtype))


def packed_twice(weight):
    return Packed(Packed((weight * 999).to(torch.int8).T, torch.tensor(0.1)), torch.rand(WIDTH) / 99)


KINDS = {
    "nf4, nested": lambda layer: four_bit(layer, quant_type="nf4", compute_dtype=torch.float32),
    "fp4": lambda layer: four_bit(layer, compress_statistics=False, quant_storage=torch.bfloat16),
    "int8": eight_bit,
    "float8": lambda layer: Unpacking(layer, lambda weight: weight.to(torch.float8_e4m3fn)),
    "wrappers": lambda layer: Unpacking(layer, packed_twice),
    "torchao int8": lambda layer: by_torchao(layer, "Int8WeightOnlyConfig"),
    "torchao float8": lambda layer: by_torchao(layer, "Float8WeightOnlyConfig"),
    "torchao nf4": lambda layer: by_torchao(layer, "nf4"),
}
EACH_KIND = [
    pytest.param(kind, marks=[slow] * kind.startswith(("torchao", "fp4", "float8"))) for kind in KINDS
]


def stack(kind, layers=4, seed=0):
    torch.manual_seed(seed)
    quantise = KINDS.get(kind, kind)
    bases = [quantise(nn.Linear(WIDTH, WIDTH)).requires_grad_(False) for _ in range(layers)]
    return nn.Sequential(Lora(bases[0]), *bases[1:-1], nn.Tanh(), Lora(bases[-1]))


def batch(seed=0, device="cpu"):
    return torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)


def train(model, optimizer, device="cpu", seeds=(0, 1)):
    """The losses, and the last gradients."""
    losses = []
    for seed in seeds:
        optimizer.zero_grad()
        (loss := model(batch(seed, device)).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, [each.grad.to("cpu", copy=True) for each in model.parameters() if each.requires_grad]


def stored(state):
    """With the types of wrappers, and the bytes of all that they hold."""
    return {
        key: (type(value), [(each.dtype, each.shape, bytes_of(each)) for each in plain_tensors(value)])
        for key, value in state.items()
    }


def bytes_of(tensor):
    return tensor.cpu().flatten().view(torch.uint8).tolist()


def least_budget(model, optimizer, x):
    with pytest.raises(BudgetError) as refusal:
        snugfit.offload(model, optimizer, (x,), device_budget=1)
    return refusal.value.minimum_bytes


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.5)


def plainly(model, device):
    """Layer by layer: only so does bitsandbytes move the scales of an 8-bit weight."""
    for layer in (each for each in model.modules() if isinstance(each, bnb.nn.Linear8bitLt)):
        layer.init_8bit_state()
        layer.to(device)
    return model.to(device)


@pytest.mark.parametrize("kind", EACH_KIND)
def test_adapters_train_as_plainly(kind, device):
    model, plain = stack(kind, 8), plainly(stack(kind, 8), device)
    weights, before, optimizer = list(model.parameters()), stored(model.state_dict()), sgd(model)
    types = list(map(type, weights))
    budget = least_budget(model, optimizer, batch(0, device))
    assert stored(model.state_dict()) == before and list(map(type, model.parameters())) == types
    with snugfit.watch(budget, device=device):
        fitted, _ = snugfit.offload(model, optimizer, (batch(0, device),), device_budget=budget)
        found = train(fitted, optimizer, device)
    assert_close(found, train(plain, sgd(plain), device), **CLOSE)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert fitted.offload_plan.verified and fitted.offload_plan.host_bytes
    state = fitted.state_dict()
    assert {each.device.type for each in plain_tensors(state) if each.numel() > 256} == {"cpu"}
    after, trained = stored(state), [name for name, each in model.named_parameters() if each.requires_grad]
    assert list(after) == list(before) and [key for key in after if after[key] != before[key]] == trained


@pytest.mark.parametrize("kind", ["nf4, nested", "int8", "wrappers"])
def test_a_released_model_has_its_codes_again(kind):
    model, plain = stack(kind), plainly(stack(kind), "cpu")
    before, types = stored(model.state_dict()), list(map(type, model.parameters()))
    snugfit.offload(model, sgd(model), (batch(),))[0].release_device()
    assert stored(model.state_dict()) == before and list(map(type, model.parameters())) == types
    assert_close(train(model, sgd(model)), train(plain, sgd(plain)), **CLOSE)


@pytest.mark.parametrize("kind", ["nf4, nested", "int8", pytest.param("torchao int8", marks=slow)])
def test_inference_in_less_than_the_codes_take(kind):
    x, plain = batch(), stack(kind, 48).eval()
    for layer in plain.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel rounds to bfloat16.
    model = stack(kind, 48).eval()
    codes = [StorageWeakRef(each.untyped_storage()) for each in plain_tensors(model.state_dict())]
    with snugfit.watch(budget := 48 * WIDTH * WIDTH // 2 * 2 // 3), torch.no_grad():
        found = snugfit.fit(model, device_budget=budget)(x)
    assert_close(found, plain(x))
    gc.collect()
    assert sum(not each.expired() for each in codes) <= 48 * (kind == "int8")  # Its biases stay.


@pytest.mark.parametrize("kind", ["fp4", "int8", "wrappers", "float8"])
@pytest.mark.parametrize("make", [sgd, pytest.param(lambda m: optim.RMSprop(m.parameters()), marks=slow)])
def test_a_checkpoint_holds_the_codes_and_the_scales(kind, make, tmp_path):
    first, second = (
        snugfit.offload(model, make(model), (batch(),)) for model in (stack(kind), stack(kind, seed=1))
    )
    train(*first)
    save_training_state(tmp_path, *first)
    load_training_state(tmp_path, *second)
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    assert stored(second[0].state_dict()) == stored(first[0].state_dict())
    assert_close(train(*second), train(*first), rtol=0, atol=0)


def test_a_checkpoint_of_another_format_is_refused(tmp_path):
    models = (stack(lambda layer, kind=kind: four_bit(layer, quant_type=kind)) for kind in ("fp4", "nf4"))
    first, second = (snugfit.offload(model, sgd(model), (batch(),)) for model in models)
    save_training_state(tmp_path, *first)
    with pytest.raises(SnugfitError, match=r"another model: weight '0.base.fp4.absmax' is only there"):
        load_training_state(tmp_path, *second)


@pytest.mark.parametrize("kind", ["int8", pytest.param("torchao int8", marks=slow)])
def test_state_dicts_load_both_ways(kind):
    fitted, _ = snugfit.offload(stack(kind), None, (batch(),))
    plain, other = stack(kind, seed=1), stack(kind, seed=2)
    plain.load_state_dict(fitted.state_dict())
    assert_close(fitted(batch()), plain(batch()))
    fitted, _ = snugfit.offload(stack(kind), None, (batch(),))
    fitted.load_state_dict(other.state_dict())
    assert_close(fitted(batch()), other(batch()))


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("kind", [lambda layer: four_bit(layer, compute_dtype=torch.bfloat16), eight_bit])
def test_a_bias_that_the_layer_casts(kind):
    model, plain = stack(kind), stack(kind)
    fitted, optimizer = snugfit.offload(model, sgd(model), (batch(),))
    with torch.autocast("cpu", cache_enabled=False):
        assert_close(train(fitted, optimizer), train(plain, sgd(plain)))
    assert_close(fitted.state_dict(), plain.state_dict())


def test_tied_layers_are_stored_once():
    model, plain = stack("nf4, nested"), stack("nf4, nested")
    for each in (model, plain):
        each[2].weight = each[1].weight
    fitted, optimizer = snugfit.offload(model, sgd(model), (batch(),))
    assert_close(train(fitted, optimizer), train(plain, sgd(plain)))
    assert engine_of(fitted).weights.keys() & {"1.weight", "2.weight"} == {"1.weight"}
    assert isinstance(model[1].weight, bnb.nn.Params4bit) and type(model[1].weight).__name__ == "Params4bit"


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize("kind", ["fp4", "int8"])
def test_a_resident_model_moves_its_scales(kind, device):
    model, plain = stack(kind), plainly(stack(kind), device)
    fitted = snugfit.fit(model, device=device, optimizer=(optimizer := sgd(model)))
    assert_close(train(fitted, optimizer, device), train(plain, sgd(plain), device), rtol=0, atol=0)
    assert type(model[1].weight) is type(plain[1].weight)


def test_a_resident_model_counts_its_scales():
    x, model = batch(), stack("fp4", 32)
    with snugfit.watch() as usage, torch.no_grad():
        copies = [each.clone() for each in model.state_dict().values() if each.is_floating_point()]
        (fitted := snugfit.fit(model, device="cpu"))(x)
        del copies
    assert usage.peak_bytes <= fitted.offload_plan.device_bytes and not fitted.offload_plan.host_bytes


def _on_a_rank():
    """Each starts with weights of its own, and takes rank 0's."""
    for kind in ("nf4, nested", "int8", "wrappers", "float8"):
        model, plain = stack(kind, seed=torch.distributed.get_rank()), stack(kind)
        fitted, optimizer = snugfit.offload(model, sgd(model), (batch(),))
        assert stored(fitted.state_dict()) == stored(plain.state_dict())
        assert_close(train(fitted, optimizer), train(plain, sgd(plain)), **CLOSE)


@slow
def test_ranks_share_the_codes_and_the_scales():
    on_ranks(2, _on_a_rank)


def test_what_cannot_be_streamed_is_named():
    class Odd(nn.Parameter):
        pass

    odd, trained, repacked = (
        nn.Linear(WIDTH, 3),
        Unpacking(nn.Linear(WIDTH, WIDTH), packed_twice),
        stack("fp4"),
    )
    odd.weight, repacked[1].weight.quant_state.packing_format_for_cpu = Odd(odd.weight.data), True
    for model, message in [
        (nn.Sequential(bnb.nn.Linear4bit(WIDTH, 8)), "'0' cannot be offloaded. It is not quantised yet"),
        (bnb.nn.Linear8bitLt(WIDTH, 8), "has_fp16_weights=False"),
        (repacked, "'1' cannot be offloaded. A call in eval mode has repacked it"),
        (odd, "'weight' cannot be offloaded: it is a Odd .* needs a plugin"),
        (trained.requires_grad_(), "'weight' cannot be offloaded: it is a Packed that is trained"),
    ]:
        with pytest.raises(SnugfitError, match=message):
            snugfit.offload(model, sgd(model), (batch(),))
    model = stack("int8")
    fitted, optimizer = snugfit.offload(model, sgd(model), (batch(),))
    model[1].bias.requires_grad_()
    with pytest.raises(SnugfitError, match=r"'1\.bias' was frozen"):
        train(fitted, optimizer)


@pytest.mark.parametrize("bits", [4, 8])
@slow
@pytest.mark.filterwarnings("ignore:The budget is unverified")
def test_qlora_in_less_than_the_quantised_weights(bits, device, tmp_path):
    hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 61, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 16}
    torch.manual_seed(0)
    config = hf.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=4, use_cache=False)
    hf.Qwen2ForCausalLM(config).save_pretrained(tmp_path / "base")
    options = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}

    def build(where):
        quantisation = hf.BitsAndBytesConfig(**options)
        base = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", device_map=where, quantization_config=quantisation
        )
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).train()

    def run(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
        return loss.item(), [
            each.grad.to("cpu", copy=True) for each in model.parameters() if each.requires_grad
        ]

    model, ids = build("cpu"), torch.randint(61, (1, 7), device=device)
    plain, optimizer = plainly(copy.deepcopy(model) if bits == 4 else build("cpu"), device), sgd(model)
    budget = 16 * 7 * 256 * 256 * bits // 8 * 9 // 10
    with snugfit.watch(budget, device=device):
        fitted = snugfit.fit(model, device_budget=budget, optimizer=optimizer)
        found = run(fitted, optimizer)
    assert_close(found, run(plain, sgd(plain)), rtol=1e-3, atol=1e-4)
    fitted.save_pretrained(tmp_path / "adapter")
    saved = peft.load_peft_weights(str(tmp_path / "adapter"), device="cpu")
    assert_close(saved, peft.get_peft_model_state_dict(plain), **CLOSE)
