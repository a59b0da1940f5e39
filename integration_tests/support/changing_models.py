"""Models whose inputs change size from call to call: each gives a function, and its arguments by size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from model_suite import DECODER, ENCODER, UNet3d, padded, tokens, transformer


@dataclass
class Job:
    model: nn.Module
    function: Callable
    arguments: Callable[..., tuple]
    sizes: list[tuple[int, ...]]
    """The first two differ in all that varies, and the first is the largest."""


JOBS: dict[str, Callable[[], Job]] = {}
LENGTHS = [(2, 400), (2, 310), (2, 256), (2, 333), (2, 399), (2, 192)]
BATCHES_AND_LENGTHS = [(4, 200), (3, 170), (4, 128), (2, 199), (4, 177), (3, 200)]
IMAGES = [(2, 128, 112), (2, 104, 96), (2, 96, 96), (2, 127, 89), (2, 90, 111)]


def listed(name):
    return lambda builder: JOBS.setdefault(name, builder)


def language_model(name, attention, sizes, masked=False, **config):
    model = transformer(name, attention, **config)

    def loss(ids, mask=None):
        return model(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False).loss

    return Job(model, loss, lambda *shape: (tokens(*shape), *[padded(*shape)] * masked), sizes)


JOBS["Llama"] = lambda: language_model("LlamaForCausalLM", "sdpa", LENGTHS, **DECODER)
JOBS["Llama, padded batches"] = lambda: language_model(
    "LlamaForCausalLM", "sdpa", BATCHES_AND_LENGTHS, masked=True, **DECODER
)
JOBS["Gemma 2"] = lambda: language_model(
    "Gemma2ForCausalLM", "eager", LENGTHS, **DECODER, head_dim=16, sliding_window=128
)
JOBS["Mixtral"] = lambda: language_model(
    "MixtralForCausalLM", "sdpa", LENGTHS, **DECODER, num_local_experts=4
)
JOBS["GPT-2"] = lambda: language_model(
    "GPT2LMHeadModel", "eager", BATCHES_AND_LENGTHS, vocab_size=2003, n_embd=64, n_layer=2, n_head=4
)


@listed("BERT")
def bert():
    model = transformer("BertModel", **ENCODER)
    return Job(model, lambda *x: model(*x)[0], lambda *s: (tokens(*s), padded(*s)), LENGTHS)


@listed("T5")
def t5():
    sizes = {"vocab_size": 2003, "d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    model = transformer("T5ForConditionalGeneration", **sizes, decoder_start_token_id=0)
    return Job(
        model,
        lambda ids, labels: model(input_ids=ids, labels=labels, use_cache=False).loss,
        lambda source, target: (tokens(2, source), tokens(2, target)),
        [(400, 150), (310, 120), (256, 128), (399, 77), (333, 149)],
    )


@listed("ESMFold block")
def esmfold():
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    widths = {"sequence_head_width": 16, "pairwise_head_width": 8}
    model = EsmFoldTriangularSelfAttentionBlock(
        TrunkConfig(sequence_state_dim=64, pairwise_state_dim=32, **widths)
    )
    return Job(
        model,
        lambda *inputs: model(*inputs)[1],
        lambda n: (torch.randn(1, n, 64), torch.randn(1, n, n, 32), padded(1, n).float()),
        [(70,), (57,), (48,), (64,), (69,)],
    )


def on_images(model, sizes=IMAGES, channels=3):
    return Job(model, model, lambda batch, *sides: (torch.randn(batch, channels, *sides),), sizes)


@listed("ResNet")
def resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    model = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=10)
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 10)
    return on_images(model, [(batch, 2 * height, 2 * width) for batch, height, width in IMAGES])


@listed("ConvNeXt")
def convnext():
    import timm

    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1), dims=(16, 32, 32, 32), ls_init_value=0.5)
    return on_images(model, [(batch, 3 * height + 1, 3 * width) for batch, height, width in IMAGES])


# Beyond these depths and heights the CPU takes another kernel, whose workspace calls for a plan of its own.
JOBS["3-D U-Net"] = lambda: on_images(
    UNet3d(8), [(1, 40, 38, 32), (1, 40, 34, 26), (1, 40, 36, 30), (1, 40, 38, 22)], channels=1
)


@listed("nn.TransformerEncoder")
def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return Job(model, model, lambda *shape: (torch.randn(*shape, 64),), BATCHES_AND_LENGTHS)


@listed("contrastive loss")
def contrastive():
    model = nn.Linear(32, 32)

    def loss(a, b):
        logits = F.normalize(model(a), dim=-1) @ F.normalize(b, dim=-1).T / 0.07
        labels = torch.arange(len(a), device=a.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    return Job(
        model, loss, lambda n: (torch.randn(n, 32), torch.randn(n, 32)), [(900,), (700,), (512,), (899,)]
    )


def build(name, device):
    torch.manual_seed(0)
    job = JOBS[name]()
    job.model.to(device).eval()
    for parameter in job.model.parameters():  # A layer that starts at zero would hide errors.
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return job
