"""Whole training loops under the default budget, with the allocator capped as a small card would be."""

import gc
import warnings
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from torch import nn

import snugfit
from model_suite import UNet3d
from snugfit._torch_private import allocator_settings, set_allocator_settings

pytestmark = pytest.mark.gpu
MIB, GIB = 1 << 20, 1 << 30


class Scored(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.model(x), labels)}


def text(model, *shape):
    tokens = torch.randint(model.config.vocab_size, shape)
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def gpt2(layers=24):
    return text(hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=1024, n_layer=layers, n_head=16)), 16, 1024)


def llama(layers=8):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "vocab_size": 64000}
    return text(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=layers)), 4, 4096)


def images(model, batch):
    return Scored(model), {"x": torch.randn(batch, 3, 224, 224), "labels": torch.randint(1000, (batch,))}


def unet():
    x = torch.randn(2, 1, 160, 160, 160)
    return Scored(UNet3d()), {"x": x, "labels": (x[:, 0] > 0).long()}


MODELS = {
    "gpt2": gpt2,
    "llama": llama,
    "short llama": lambda: llama(2),
    "resnet": lambda: images(torchvision.models.resnet50(), 256),
    "vit": lambda: images(torchvision.models.vit_b_16(), 192),
    "unet": unet,
}


@contextmanager
def capped(gib):
    gc.collect()
    torch.cuda.empty_cache()
    cap = gib * GIB + torch.cuda.memory_reserved()  # Earlier tests' leftovers are not this card's.
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def users_settings():
    before, expands = allocator_settings()
    yield set_allocator_settings
    set_allocator_settings(f"expandable_segments:{expands}")
    set_allocator_settings(before)


def prepared(name, offloads=False, **options):
    """A function that takes one AdamW step, and returns its loss."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, batch = MODELS[name]()
    optimizer, call = (
        torch.optim.AdamW(model.parameters(), 1e-4),
        snugfit.fit(model, outputs=("loss",), **options),
    )
    if offloads:
        call, optimizer = snugfit.offload(call, optimizer, (), batch, dtype=torch.bfloat16)

    def step():
        settings = allocator_settings()
        with torch.autocast("cuda", torch.bfloat16, enabled=not offloads):
            loss = call(**batch)["loss"]
        assert allocator_settings() == settings
        loss.backward()
        assert allocator_settings() == settings
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def train(name, gib, **options):
    with capped(gib), warnings.catch_warnings():
        warnings.filterwarnings("error", "The budget is unverified")
        step = prepared(name, **options)
        losses = [step() for _ in range(4)]
        del step
    assert losses[-1] < losses[0]


def cards(*quick, **slow):
    many = [pytest.param(name, gib, marks=pytest.mark.slow) for name, caps in slow.items() for gib in caps]
    return pytest.mark.parametrize(("name", "gib"), [*quick, *many])


@cards(
    ("gpt2", 8), ("resnet", 4), gpt2=(10, 12, 16), llama=(6, 8, 12), resnet=(6, 8), vit=(4, 8), unet=(4, 6)
)
def test_four_steps_of_adamw(name, gib):
    train(name, gib)


@cards(("llama", 6), gpt2=(8, 10, 12), resnet=(4, 8), vit=(4,), unet=(4,))
def test_with_no_expandable_segments(name, gib, users_settings):
    users_settings("expandable_segments:False")
    train(name, gib)


@cards(("llama", 4), gpt2=(4, 6))
def test_offloaded(name, gib):
    train(name, gib, offloads=True)


@pytest.mark.slow
@pytest.mark.parametrize("gib", [4, 6])
def test_compiled(gib):
    train("short llama", gib, compile=True)


@pytest.mark.parametrize("fails", [False, True])
def test_the_users_allocator_settings_hold_outside_the_passes(users_settings, fails):
    users_settings("garbage_collection_threshold:0.9")
    x, seen = torch.ones(64 * MIB, device="cuda", requires_grad=True), []

    def note(gradient):
        seen.append(allocator_settings())
        if fails:
            raise ValueError("stop")

    x.register_hook(note)
    fitted = snugfit.fit(lambda x: x.sin().cos().sum())
    with capped(1.5):
        loss = fitted(x)
        assert allocator_settings() == ("garbage_collection_threshold:0.9", False)
        try:
            loss.backward()
        except ValueError:
            assert fails
    assert seen == [("garbage_collection_threshold:0.9,expandable_segments:True", True)]
    assert allocator_settings() == ("garbage_collection_threshold:0.9", False)


@pytest.mark.parametrize("budget", [1500 * MIB, 6500 * MIB])
def test_cudnn_does_not_search_inside_a_budget(monkeypatch, budget):
    """With the larger one the model runs as it is. Each has shapes that cuDNN has not met."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, x = (
        torchvision.models.resnet50().cuda(),
        torch.randn(64 - budget // GIB, 3, 224, 224, device="cuda"),
    )
    with snugfit.watch(budget, device="cuda"):
        snugfit.fit(lambda x: model(x).square().mean(), budget)(x).backward()
    assert torch.backends.cudnn.benchmark
