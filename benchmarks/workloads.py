"""The workloads, and each one's peers: what a user gets today."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from evoformer_by_hand import by_hand
from pair_block import PairBlock
from torch import nn
from torch.utils.checkpoint import checkpoint

from snugfit_models import Evoformer

Way = Callable[..., Any]
_PADDING = 9
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Case:
    """Every way is called with `args` and `kwargs`, and `then` gives the tensors to compare."""

    model: Way
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    then: Callable[[Any], Any] = lambda result: result
    outputs: tuple[str, ...] | None = None
    peers: dict[str, Callable[[], Way]] = field(default_factory=dict)
    """Each makes a way, or raises ImportError."""
    exact: Callable[[], Any] | None = None
    """What errors are measured against, if not eager."""


@dataclass(frozen=True)
class Workload:
    title: str
    case: Callable[[], Case]
    dtype: torch.dtype
    budgets_mib: Sequence[int]
    trains: bool = False
    compiles: bool = True
    """Whether the first budget also runs with `compile=True`."""
    apart: Sequence[str] = ()
    """Peers that need a process of their own, as they patch a library or the model."""


def _compiled(function: Way) -> Way:
    return torch.compile(function, dynamic=False)


def _evoformer(dtype: torch.dtype) -> Case:
    def with_trifast() -> Way:
        from trifast import triangle_attention

        # Inductor fails to build its kernel, so it runs between two compiled parts.
        return by_hand(model, 100, _compiled, torch.compiler.disable(triangle_attention))

    model = Evoformer().to("cuda", dtype).eval()
    shapes = (1, 300, 800, 256), (1, 800, 800, 128)
    peers = {
        "`torch.compile`": partial(_compiled, model),
        "by hand": partial(by_hand, model, 100),
        "the expert": partial(by_hand, model, 100, _compiled),
        "the expert with trifast": with_trifast,
    }
    return Case(model, [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes], peers=peers)


def _esmfold() -> Case:
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    with torch.device("cuda"):
        block = EsmFoldTriangularSelfAttentionBlock(TrunkConfig()).eval()
        inputs = torch.randn(1, 1024, 1024), torch.randn(1, 1024, 1024, 128), torch.ones(1, 1024)
    for parameter in block.parameters():  # Many of its layers start at zero, which would hide errors.
        if not parameter.any():
            parameter.normal_(std=0.02)
    peers = {
        "`torch.compile`": partial(_compiled, block),
        "its own `chunk_size=16`": lambda: partial(block, chunk_size=16),
    }
    return Case(block, inputs, peers=peers)


def _backward_into(model: torch.nn.Module) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    """Gives a function that ends a step, into gradients that exist. It returns a few of them."""
    weights = list(model.parameters())
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    watched = [each.grad for each in weights if each.ndim > 1 and each.numel() <= 4 << 20][:4]

    def finish(loss: torch.Tensor) -> list[torch.Tensor]:
        for each in watched:
            each.zero_()
        loss.backward()
        return watched

    return finish


def _llama(length: int, trains: bool) -> Case:
    from transformers import AutoModelForCausalLM, LlamaConfig

    def checkpointed() -> Way:
        twin = copy.deepcopy(model, {id(each): each for each in model.parameters()})
        twin.gradient_checkpointing_enable()
        return twin

    def compiled() -> Way:
        """It need not return the logits either."""
        loss = _compiled(lambda **inputs: model(**inputs).loss)
        return lambda **inputs: SimpleNamespace(loss=loss(**inputs))

    def liger(twin: Any) -> Way:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=twin)
        return partial(twin, skip_logits=True)

    config = LlamaConfig(**LLAMA_1B)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train(trains)
        tokens = torch.randint(config.vocab_size, (1, length))
    peers = {"`torch.compile`": compiled, "Liger": lambda: liger(model)}
    if trains:
        peers |= {
            "checkpointing": checkpointed,
            "Liger + checkpointing": lambda: liger(checkpointed()),
        }
    finish = _backward_into(model) if trains else lambda loss: loss

    def then(result: Any) -> Any:
        loss = result.loss
        del result  # A peer's logits must not last through the backward pass.
        return finish(loss)

    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return Case(model, (), inputs, then, ("loss",), peers)


def _vae() -> Case:
    from diffusers import AutoencoderKL

    def tiled() -> Way:
        (other := copy.deepcopy(model)).enable_tiling()
        return other.decode

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 512}
    model = AutoencoderKL(**blocks, **sizes).to("cuda", torch.bfloat16).eval()
    # A gradient across the image gives each tile other statistics, as a real picture has.
    latent = (torch.randn(1, 4, 256, 256) + torch.linspace(-1, 1, 256)).to("cuda", torch.bfloat16)
    peers = {"`torch.compile`": partial(_compiled, model.decode), "`enable_tiling()`": tiled}
    return Case(
        model.decode, [latent], peers=peers, exact=lambda: copy.deepcopy(model).float().decode(latent.float())
    )


def _evoformer_training() -> Case:
    def loss(msa: torch.Tensor, pair: torch.Tensor, checkpoints: bool = False) -> torch.Tensor:
        for block in blocks:
            msa, pair = checkpoint(block, msa, pair, use_reentrant=False) if checkpoints else block(msa, pair)
        return msa.float().square().mean() + pair.float().square().mean()

    with torch.device("cuda"):
        blocks = torch.nn.ModuleList(Evoformer() for _ in range(4)).bfloat16()
        inputs = torch.randn(1, 128, 384, 256).bfloat16(), torch.randn(1, 384, 384, 128).bfloat16()
    peers = {"checkpointing": lambda: partial(loss, checkpoints=True)}
    return Case(loss, inputs, then=_backward_into(blocks), peers=peers)


def _pair_inputs(residues: int) -> list[torch.Tensor]:
    """The last few residues are padding."""
    exists = (torch.arange(residues, device="cuda") < residues - _PADDING).to(HALF)
    return [torch.randn(1, residues, residues, 128, device="cuda", dtype=HALF), exists.outer(exists)[None]]


def _pairformer() -> Case:
    block = PairBlock().to("cuda", HALF)
    peers = {
        "cuEquivariance": lambda: partial(block, by_kernels=True),
        "cuEquivariance, compiled": lambda: _compiled(partial(block, by_kernels=True)),
    }
    return Case(block, _pair_inputs(1024), then=lambda pair: pair[:, :-_PADDING, :-_PADDING], peers=peers)


def _pairformer_training() -> Case:
    def loss_by(call: Way) -> Way:
        def loss(pair: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            for block in blocks:
                pair = call(block, pair, mask)
            return (pair * mask[..., None]).float().square().mean()

        return loss

    def by_kernels(block: PairBlock, *inputs: torch.Tensor) -> torch.Tensor:
        return block(*inputs, by_kernels=True)

    blocks = torch.nn.ModuleList(PairBlock() for _ in range(4)).to("cuda", HALF)
    compiled, saving = _compiled(by_kernels), partial(checkpoint, use_reentrant=False)
    peers = {
        "checkpointing": partial(loss_by, saving),
        "cuEquivariance": partial(loss_by, by_kernels),
        "cuEquivariance, compiled": partial(loss_by, compiled),
        "cuEquivariance, compiled + checkpointing": partial(loss_by, partial(saving, compiled)),
    }
    return Case(loss_by(PairBlock.__call__), _pair_inputs(512), then=_backward_into(blocks), peers=peers)


def _kernel_sum() -> Case:
    def weights(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (x[:, None] - y).square().sum(-1).neg().exp()

    # Inductor fuses the last sum only if it is not written as a product of matrices.
    peers = {
        "one fused kernel": partial(_compiled, lambda x, y, v: (weights(x, y) * v.T).sum(1, keepdim=True))
    }
    inputs = [torch.randn(30000, width, device="cuda") for width in (3, 3, 1)]
    return Case(lambda x, y, v: weights(x, y) @ v, inputs, peers=peers)


def _graph_training() -> Case:
    def loss(nodes: torch.Tensor, senders: torch.Tensor, receivers: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            messages = layer(torch.cat([nodes[senders], nodes[receivers]], 1))
            nodes = nodes + torch.zeros_like(nodes).index_add_(0, receivers, messages) / 40
        return nodes.square().mean()

    with torch.device("cuda"):
        layers = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 256), nn.SiLU(), nn.Linear(256, 128)) for _ in range(4)
        )
        inputs = torch.randn(50_000, 128), *torch.randint(50_000, (2, 2_000_000))
    return Case(
        loss, inputs, then=_backward_into(layers), peers={"`torch.compile`": partial(_compiled, loss)}
    )


def _unet_training() -> Case:
    from monai.networks.nets import DynUNet

    def loss(scans: torch.Tensor, labels: torch.Tensor, network: nn.Module | None = None) -> torch.Tensor:
        return nn.functional.cross_entropy((network or model)(scans).float(), labels)

    def exact() -> list[torch.Tensor]:
        return _backward_into(wide := copy.deepcopy(model).float())(loss(scans.float(), labels, wide))

    with torch.device("cuda"):
        model = DynUNet(3, 1, 14, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320]).to(HALF)
        scans, labels = torch.randn(2, 1, 128, 128, 128, dtype=HALF), torch.randint(14, (2, 128, 128, 128))
    peers = {"`torch.compile`": partial(_compiled, loss)}
    return Case(loss, (scans, labels), then=_backward_into(model), peers=peers, exact=exact)


HALF, FULL = torch.bfloat16, torch.float32
WORKLOADS = {
    "pairformer": Workload("Pair block, 1,024 residues, bf16", _pairformer, HALF, (1200,)),
    "pairformer-training": Workload(
        "Four pair blocks, training on 512 residues, bf16", _pairformer_training, HALF, (3000,), trains=True
    ),
    "kernel-sum": Workload("Gaussian kernel sum, 30,000 points, fp32", _kernel_sum, FULL, (500,)),
    "graph-training": Workload(
        "Message passing, training on 2 million edges, fp32", _graph_training, FULL, (1000,), trains=True
    ),
    "unet-training": Workload(
        "3-D U-Net, training on 2 × 128³, bf16", _unet_training, HALF, (1770,), trains=True
    ),
    "evoformer-bf16": Workload(
        "Evoformer block, 300 × 800, bf16", partial(_evoformer, HALF), HALF, (1000, 600, 700, 2000)
    ),
    "evoformer-fp32": Workload(
        "Evoformer block, 300 × 800, fp32", partial(_evoformer, FULL), FULL, (2000, 1100, 1400)
    ),
    "esmfold": Workload("ESMFold block, 1,024 residues, fp32", _esmfold, FULL, (2500, 1500, 5000)),
    "llama": Workload(
        "Llama 1B shape, loss of 32,768 tokens, bf16",
        partial(_llama, 32768, False),
        HALF,
        (1500, 500, 3000),
        apart=("Liger",),
    ),
    "llama-training": Workload(
        "Llama 1B shape, training on 16,384 tokens, bf16",
        partial(_llama, 16384, True),
        HALF,
        (3000, 6000, 20000),
        trains=True,
        apart=("Liger", "Liger + checkpointing"),
    ),
    "vae": Workload("VAE decode, 2,048 px, bf16", _vae, HALF, (3300, 6000)),
    "evoformer-training": Workload(
        "Four Evoformer blocks, training on 128 × 384, bf16",
        _evoformer_training,
        HALF,
        (3000, 6000),
        trains=True,
        compiles=False,
    ),
}
