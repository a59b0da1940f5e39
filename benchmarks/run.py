"""snugfit beside what a user gets today, on a GPU, in one run.

python benchmarks/run.py [--no-compile] [--no-peers] [--plans] [workload ...]
"""

import argparse
import copy
import importlib.util
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import training
from evoformer_by_hand import by_hand
from measure import Table

from snugfit_models import Evoformer

Options = argparse.Namespace


def _evoformer(dtype: torch.dtype, budget_mib: int, options: Options) -> None:
    model = Evoformer().to("cuda", dtype).eval()
    inputs = [
        torch.randn(shape, device="cuda", dtype=dtype) for shape in ((1, 300, 800, 256), (1, 800, 800, 128))
    ]
    table = Table(f"Evoformer block, 300 × 800, {str(dtype).removeprefix('torch.')}")
    table.measure("eager", lambda: model(*inputs))
    ways: dict[str, Callable[..., object]] = {"by hand + sdpa": by_hand(model, 100)}
    if options.compile:
        ways["torch.compile"] = torch.compile(model, dynamic=False)
        ways["by hand + sdpa + torch.compile"] = by_hand(
            model, 100, lambda body: torch.compile(body, dynamic=False)
        )
    for name, way in ways.items() if options.peers else ():
        table.measure(name, lambda way=way: way(*inputs))
    for compile in (False, True)[: 1 + options.compile]:
        table.fitted(model, budget_mib, inputs, compile=compile)


def esmfold(options: Options) -> None:
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

    block = EsmFoldTriangularSelfAttentionBlock(TrunkConfig()).cuda().eval()
    for parameter in block.parameters():  # Many of its layers start at zero, which would hide errors.
        if not parameter.any():
            parameter.normal_(std=0.02)
    inputs = [
        torch.randn(1, 1024, 1024).cuda(),
        torch.randn(1, 1024, 1024, 128).cuda(),
        torch.ones(1, 1024).cuda(),
    ]
    table = Table("ESMFold trunk block, 1,024 residues, float32", runs=3)
    table.measure("eager", lambda: block(*inputs))
    if options.peers:
        table.measure("its own chunk_size=16", lambda: block(*inputs, chunk_size=16))
    table.fitted(block, 2500, inputs)


def _llama_1b() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = LlamaConfig(
        **sizes,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def llama(options: Options) -> None:
    model = _llama_1b()
    tokens = torch.randint(model.config.vocab_size, (1, 32768), device="cuda")
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    table = Table("Llama 1B shape, loss of 32,768 tokens, bfloat16", runs=3)
    table.measure("eager", lambda: model(**inputs).loss)
    table.fitted(model, 1500, (), inputs, outputs=("loss",))
    if options.peers and importlib.util.find_spec("liger_kernel") is None:
        print("  Liger is not installed: pip install liger-kernel")
    elif options.peers:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
        table.measure("Liger", lambda: model(**inputs, skip_logits=True).loss)


def vae(options: Options) -> None:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    model = AutoencoderKL(
        **blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512
    )
    model = model.to("cuda", torch.bfloat16).eval()
    # A gradient across the image gives each tile other statistics, as a real picture has.
    latent = (torch.randn(1, 4, 256, 256) + torch.linspace(-1, 1, 256)).to("cuda", torch.bfloat16)
    exact = copy.deepcopy(model).float().decode(latent.float()).sample.cpu()
    table = Table("Stable Diffusion VAE shape, decode 2,048 px, bfloat16; error against float32", 3, exact)
    table.measure("eager", lambda: model.decode(latent))
    table.fitted(model.decode, 3300, [latent])
    if options.peers:
        model.enable_tiling()
        table.measure("enable_tiling()", lambda: model.decode(latent))


WORKLOADS: dict[str, Callable[[Options], None]] = {
    "evoformer-fp32": lambda options: _evoformer(torch.float32, 3000, options),
    "evoformer-bf16": lambda options: _evoformer(torch.bfloat16, 1500, options),
    "esmfold": esmfold,
    "llama": llama,
    "vae": vae,
    "evoformer-training": torch.enable_grad()(training.evoformer),
    "llama-training": torch.enable_grad()(lambda options: training.llama(_llama_1b(), options)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help="the compiled ways"
    )
    parser.add_argument(
        "--peers", action=argparse.BooleanOptionalAction, default=True, help="the other tools"
    )
    parser.add_argument("--plans", action="store_true", help="print each plan")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}; there are {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA device, and torch finds none")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    Table.shows_plans = options.plans
    names = options.workloads or list(WORKLOADS)
    if options.peers and {"llama", "llama-training"} <= set(names):
        # Liger patches transformers for the rest of the process.
        names.remove("llama-training")
        flags = [flag for flag in sys.argv[1:] if flag.startswith("--")]
        subprocess.run([sys.executable, __file__, "llama-training", *flags], check=True)
    torch._dynamo.config.recompile_limit = 64
    torch.manual_seed(0)
    with torch.no_grad():
        for name in names:
            WORKLOADS[name](options)


if __name__ == "__main__":
    main()
