"""Small forms of the models that people run, with random weights, at sizes where activations dominate.

A builder takes `k`, which lengthens the input: 1 on the CPU, more on a GPU, where libraries take megabytes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import snugfit


@dataclass
class Case:
    model: Callable
    args: tuple = ()
    kwargs: dict = field(default_factory=dict)
    outputs: tuple | None = None
    method: str | None = None
    fresh: Callable[[Callable], dict] | None = None
    """Makes the arguments that a call changes, such as a cache."""

    def arguments(self):
        return self.args, self.kwargs | (self.fresh(self.model) if self.fresh else {})

    def entry(self):
        return getattr(self.model, self.method) if self.method else self.model


SUITE: dict[str, Callable[[int], Case]] = {}


def listed(name):
    return lambda builder: SUITE.setdefault(name, builder)


def build(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        case = SUITE[name](1 if device == "cpu" else 4)
    if isinstance(case.model, nn.Module):
        case.model.to(device).eval()
        for parameter in case.model.parameters():  # A layer that starts at zero would hide errors.
            if not parameter.any():
                nn.init.normal_(parameter, std=0.02)
    return case


def tensors_of(result):
    if isinstance(result, torch.Tensor):
        return [result]
    if isinstance(result, dict | tuple | list):
        return [
            t for item in (result.values() if isinstance(result, dict) else result) for t in tensors_of(item)
        ]
    layers = getattr(result, "layers", ())
    return [t for layer in layers for t in (layer.keys, layer.values)]


def transformer(name, attention="eager", **config):
    import transformers

    cls = getattr(transformers, name)
    return cls._from_config(cls.config_class(**config), attn_implementation=attention)


def tokens(batch, length):
    return torch.randint(3, 2000, (batch, length))


def padded(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -length // 5 :] = 0
    return mask


DECODER = {"vocab_size": 2003, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
ENCODER = {key: value for key, value in DECODER.items() if key != "num_key_value_heads"}


def scored(model, batch, length, **more):
    ids = tokens(batch, length)
    return Case(
        model, kwargs={"input_ids": ids, "labels": ids, "use_cache": False, **more}, outputs=("loss",)
    )


def gpt2(attention, k):
    config = {"vocab_size": 2003, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 4096}
    return scored(
        transformer("GPT2LMHeadModel", attention, **config, bos_token_id=1, eos_token_id=1), 2, 509 * k
    )


SUITE["GPT-2, eager attention"] = lambda k: gpt2("eager", k)
SUITE["GPT-2, sdpa"] = lambda k: gpt2("sdpa", k)
SUITE["Llama, labels"] = lambda k: scored(transformer("LlamaForCausalLM", "sdpa", **DECODER), 1, 1021 * k)


@listed("Llama, padding mask")
def llama_padded(k):
    return scored(
        transformer("LlamaForCausalLM", "sdpa", **DECODER), 2, 701 * k, attention_mask=padded(2, 701 * k)
    )


@listed("Llama, KV cache")
def llama_cached(k):
    prefix = tokens(1, 97)
    kwargs = {"input_ids": tokens(1, 1021 * k), "logits_to_keep": 1}
    model = transformer("LlamaForCausalLM", "sdpa", **DECODER)
    return Case(model, kwargs=kwargs, fresh=lambda model: {"past_key_values": model(prefix).past_key_values})


@listed("Gemma 2")
def gemma(k):
    return scored(transformer("Gemma2ForCausalLM", **DECODER, head_dim=16, sliding_window=128), 1, 701 * k)


SUITE["Mixtral"] = lambda k: scored(
    transformer("MixtralForCausalLM", **DECODER, num_local_experts=4), 1, 701 * k
)


@listed("BERT")
def bert(k):
    return Case(transformer("BertModel", **ENCODER), (tokens(2, 509 * k), padded(2, 509 * k)))


@listed("DeBERTa-v2")
def deberta(k):
    relative = {"relative_attention": True, "position_buckets": 32, "pos_att_type": ["p2c", "c2p"]}
    return Case(
        transformer("DebertaV2Model", **ENCODER, **relative), (tokens(2, 401 * k), padded(2, 401 * k))
    )


@listed("T5")
def t5(k):
    sizes = {"vocab_size": 2003, "d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    model = transformer("T5ForConditionalGeneration", **sizes, decoder_start_token_id=0)
    kwargs = {"input_ids": tokens(1, 701 * k), "labels": tokens(1, 211 * k), "use_cache": False}
    return Case(model, kwargs=kwargs, outputs=("loss",))


@listed("Whisper")
def whisper(k):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 256}
    config = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    model = transformer("WhisperModel", vocab_size=2003, d_model=64, max_source_positions=750 * k, **config)
    kwargs = {
        "input_features": torch.randn(1, 80, 1500 * k),
        "decoder_input_ids": tokens(1, 37),
        "use_cache": False,
    }
    return Case(model, kwargs=kwargs)


@listed("ViT")
def vit(k):
    sizes = {key: ENCODER[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")}
    model = transformer("ViTModel", **sizes, num_attention_heads=4, image_size=192, patch_size=8)
    return Case(model, (torch.randn(2 * k * k, 3, 192, 192),))


@listed("SAM's encoder")
def sam(k):
    sizes = {
        "hidden_size": 64,
        "output_channels": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "mlp_dim": 256,
    }
    side = 256 if k == 1 else 512
    model = transformer(
        "SamVisionModel", **sizes, image_size=side, patch_size=8, window_size=7, global_attn_indexes=[1]
    )
    return Case(model, (torch.randn(1, 3, side, side),))


@listed("Swin")
def swin(k):
    import timm

    sizes = {"embed_dim": 32, "depths": (2, 2), "num_heads": (2, 4), "img_size": 224}
    return Case(
        timm.create_model("swin_tiny_patch4_window7_224", **sizes), (torch.randn(3 * k * k, 3, 224, 224),)
    )


@listed("ConvNeXt")
def convnext(k):
    import timm

    model = timm.create_model("convnext_atto", depths=(1, 1, 1, 1), ls_init_value=0.5)
    return Case(model, (torch.randn(2, 3, 384 * k, 352 * k),))


@listed("ResNet-50")
def resnet(k):
    import torchvision

    return Case(torchvision.models.resnet50(), (torch.randn(1, 3, 704 * k, 640 * k),))


@listed("ESMFold block")
def esmfold(k):
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    config = TrunkConfig(
        sequence_state_dim=64, pairwise_state_dim=32, sequence_head_width=16, pairwise_head_width=8
    )
    n = 97 * k
    inputs = torch.randn(1, n, 64), torch.randn(1, n, n, 32), padded(1, n).float()
    return Case(EsmFoldTriangularSelfAttentionBlock(config), inputs)


@listed("diffusers VAE")
def vae(k):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    model = AutoencoderKL(**blocks, block_out_channels=(16, 32, 32), norm_num_groups=8)
    return Case(model, (torch.randn(1, 4, 45 * k, 53 * k) + torch.linspace(-2, 2, 53 * k),), method="decode")


@listed("diffusers UNet")
def unet(k):
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
    blocks["up_block_types"] = ("UpBlock2D", "CrossAttnUpBlock2D")
    model = UNet2DConditionModel(
        **blocks, block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32
    )
    return Case(model, (torch.randn(2, 4, 40 * k, 48 * k), torch.tensor(10), torch.randn(2, 77, 32)))


@listed("nn.TransformerEncoder")
def encoder(k):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(64, 4, 512, batch_first=True), 2, enable_nested_tensor=False
    )
    return Case(model, (torch.randn(2, 509 * k, 64),), {"src_key_padding_mask": padded(2, 509 * k) == 0})


class UNet3d(nn.Module):
    def __init__(self, width=16):
        super().__init__()

        def stage(before, after):
            layers = [
                (nn.Conv3d(c, after, 3, padding=1), nn.InstanceNorm3d(after), nn.ReLU())
                for c in (before, after)
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.down, self.middle, self.up = stage(1, width), stage(width, 2 * width), stage(2 * width, width)
        self.widen, self.head = nn.ConvTranspose3d(2 * width, width, 2, 2), nn.Conv3d(width, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.head(self.up(torch.cat([skip, self.widen(self.middle(F.max_pool3d(skip, 2)))], 1)))


SUITE["3-D U-Net"] = lambda k: Case(UNet3d(), (torch.randn(1, 1, 46 * k, 40 * k, 36),))


def points(k):
    return torch.randn(401 * k, 24), torch.randn(997 * k, 24)


@listed("nearest neighbours, by broadcasting")
def broadcast_neighbours(k):
    return Case(lambda a, b: (a[:, None] - b).square().sum(-1).topk(5, largest=False), points(k))


SUITE["nearest neighbours, by cdist"] = lambda k: Case(
    lambda a, b: torch.cdist(a, b).topk(5, largest=False), points(3 * k)
)


@listed("contrastive loss")
def contrastive(k):
    def loss(a, b):
        logits = F.normalize(a, dim=-1) @ F.normalize(b, dim=-1).T / 0.07
        labels = torch.arange(len(a), device=a.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    return Case(loss, (torch.randn(1499 * k, 32), torch.randn(1499 * k, 32)))


@dataclass
class Run:
    tensors: list
    peak_bytes: int
    seconds: float
    planned_bytes: int | None
    splits_dropout: bool = False


def run(case, device, budget=None):
    """Eager, or fitted to `budget`. The peak is that of the first call, planning included."""
    entry = case.entry()
    if budget is not None:
        entry = snugfit.fit(entry, budget, outputs=case.outputs)
    args, kwargs = case.arguments()
    with snugfit.watch(device=device) as usage:
        result = entry(*args, **kwargs)
    tensors = [result[name] for name in case.outputs] if case.outputs else tensors_of(result)
    args, kwargs = case.arguments()
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    entry(*args, **kwargs)
    torch.get_device_module(device).synchronize()
    seconds = time.perf_counter() - began
    args, kwargs = case.arguments()
    return Run(tensors, usage.peak_bytes, seconds, budget and entry.plan(*args, **kwargs).peak_bytes)


def for_training(case):
    """A function that returns a loss, and the tensors that get gradients: the weights, or else the inputs."""
    is_module = isinstance(case.model, nn.Module)
    leaves = (
        list(case.model.train().parameters()) if is_module else [each.requires_grad_() for each in case.args]
    )
    entry = case.entry()

    def loss(*args, **kwargs):
        result = entry(*args, **kwargs)
        if case.outputs:
            return result["loss"]
        tensors = [each for each in tensors_of(result.logits if case.fresh else result) if each.requires_grad]
        return sum(each.sin().mean() for each in tensors)

    return loss, leaves


def train(case, device, budget=None):
    """One step, eager or fitted, that adds to gradients which exist. The tensors are the loss and those."""
    loss, leaves = for_training(case)
    entry = loss if budget is None else snugfit.fit(loss, budget)
    for leaf in leaves:
        leaf.grad = torch.zeros_like(leaf)
    with torch.no_grad():
        args, kwargs = case.arguments()
    plan = budget and entry.plan(*args, **kwargs)
    torch.manual_seed(1)
    with snugfit.watch(device=device) as usage:
        began = time.perf_counter()
        (result := entry(*args, **kwargs)).backward()
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - began
    tensors = [result.detach(), *(leaf.grad for leaf in leaves)]
    splits = bool(plan) and "Dropout is split" in plan._report  # Printing it would search for advice.
    return Run(tensors, usage.peak_bytes, seconds, plan and plan.peak_bytes, splits)
