"""A text-to-video pipeline in a third of its weights' size, beside diffusers' group offloading.

python benchmarks/pipeline.py [--tiny]

It has Wan's shapes, with random weights in bf16: the UMT5-XXL text encoder, the 5B denoiser, and the VAE of
Wan 2.1. The encoder and the denoiser are each larger than the budget. snugfit runs under a cap on the
allocator from its first call; the others have the whole card. It needs a GPU, unless it is --tiny.
"""

import gc
import os
import sys
import time

import diffusers
import torch
import transformers
from diffusers.hooks import HookRegistry, apply_group_offloading
from measure import CAP_OVER_BUDGET, MIB
from tokenizers import Tokenizer, models, pre_tokenizers

import snugfit

PROMPT = "a cat walks on the moon"
REAL = {
    "encoder": {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64},
    "denoiser": {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30},
    "vae": {},
    "call": {"height": 480, "width": 832, "num_frames": 17, "num_inference_steps": 6},
}
TINY = {
    "encoder": {"vocab_size": 1000, "d_model": 64, "d_ff": 2048, "num_layers": 3, "num_heads": 1},
    "denoiser": {"num_attention_heads": 1, "ffn_dim": 2048, "num_layers": 3},
    "vae": {"base_dim": 4, "num_res_blocks": 0},
    "call": {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 16},
}


def build(shape, device):
    """No weight is ever in float32 or on another device."""
    words = Tokenizer(models.WordLevel({x: at for at, x in enumerate(["<pad>", *PROMPT.split()])}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**shape["encoder"]))
        denoiser = diffusers.WanTransformer3DModel(text_dim=encoder.config.d_model, **shape["denoiser"])
        vae = diffusers.AutoencoderKLWan(**shape["vae"])
    torch.set_default_dtype(torch.float32)
    pipe = diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=encoder.eval(),
        transformer=denoiser.eval(),
        vae=vae.eval(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def ways(pipe, device, budget):
    """They use the same weights, one after the other."""
    yield "All on the card", pipe
    fitted = snugfit.fit(pipe, device_budget=budget, device=device)
    cap(device, CAP_OVER_BUDGET * budget)
    yield f"**snugfit, {budget // MIB:,} MiB in all**", fitted
    cap(device, None)
    pipe.remove_all_hooks()
    pipe.vae.to(device)
    streams = {"use_stream": True, "record_stream": True} if device.type == "cuda" else {}
    apply_group_offloading(pipe.text_encoder, device, offload_type="leaf_level", **streams)
    apply_group_offloading(pipe.transformer, device, num_blocks_per_group=1, **streams)
    yield "Group offloading with streams, the denoiser by blocks", pipe
    for name in ("group_offloading", "lazy_prefetch_group_offloading", "layer_execution_tracker"):
        HookRegistry.check_if_exists_or_initialize(pipe.transformer).remove_hook(name, recurse=True)
    apply_group_offloading(pipe.transformer, device, offload_type="leaf_level", **streams)
    yield "Group offloading with streams, the denoiser by leaves", pipe


def cap(device, nbytes):
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1] if nbytes else 1.0)


def measured(pipe, device, arguments):
    """Its video, the seconds of three calls, and the peak of them all. On a card that counts every tensor."""
    gc.collect()
    before, seconds = torch.cuda.memory_allocated() if device.type == "cuda" else 0, []
    with snugfit.watch(device=device) as usage:
        for _ in range(3):
            began = time.perf_counter()
            video = pipe(PROMPT, generator=torch.Generator().manual_seed(0), **arguments).frames
            seconds.append(time.perf_counter() - began)  # The video is on the CPU, so the card has finished.
    return torch.from_numpy(video), seconds, before + usage.peak_bytes


def main(is_tiny):
    shape, device = (TINY, torch.device("cpu")) if is_tiny else (REAL, torch.device("cuda", 0))
    pipe = build(shape, device)
    weights = sum(
        x.nbytes for part in (pipe.text_encoder, pipe.transformer, pipe.vae) for x in part.parameters()
    )
    print(f"{weights // MIB:,} MiB of weights; {shape['call']}\n")
    print("| Way | s | first call, s | MiB | differs by |\n|---|--:|--:|--:|--:|")
    first = None
    for name, way in ways(pipe, device, weights // 3):
        video, (start, *later), peak = measured(way, device, shape["call"])
        first = video if first is None else first
        difference = (video - first).norm() / (first - first.mean()).norm()
        print(f"| {name} | {min(later):.2f} | {start:.1f} | {peak // MIB:,} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    os.environ["SNUGFIT_DISABLE_CACHE"] = "1"
    main("--tiny" in sys.argv)
