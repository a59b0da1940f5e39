"""How long a repeated call takes, plain and fitted, in models whose Python reads their tensors. On one core.

python benchmarks/gaps.py [--training] [part of a name ...]

The budget is 70% of the plain call's measured peak, so the fitted call runs through a plan.
"""

import statistics
import sys
import time
import warnings

import numpy as np
import torch
import transformers as hf

import snugfit

MIB, ROUNDS, WARM_UP, SHARE = 2**20, 7, 2, 0.7
TEXT = {"vocab_size": 8003, "hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
IMAGE_TOKEN = 8000


def prompt(image_tokens, text_tokens=500):
    ids = torch.randint(IMAGE_TOKEN - 1, (1, image_tokens + text_tokens))
    ids[0, 10 : 10 + image_tokens] = IMAGE_TOKEN
    return ids


def qwen():
    rope = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
    vision = {
        "depth": 4,
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_heads": 4,
        "out_hidden_size": 256,
    }
    config = hf.Qwen2_5_VLConfig(
        text_config=TEXT | HEADS | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=vision | {"fullatt_block_indexes": [1, 3]},
        image_token_id=IMAGE_TOKEN,
        video_token_id=IMAGE_TOKEN + 1,
        vision_start_token_id=IMAGE_TOKEN + 2,
    )
    model = hf.Qwen2_5_VLForConditionalGeneration(config)

    def loss(ids, pixels, grid):
        image = {
            "pixel_values": pixels,
            "image_grid_thw": grid,
            "mm_token_type_ids": ids.eq(IMAGE_TOKEN).int(),
        }
        return model(input_ids=ids, labels=ids, use_cache=False, **image).loss

    return model, loss, lambda: (prompt(256), torch.randn(1024, 1176), torch.tensor([[1, 32, 32]]))


def llava():
    vision = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**TEXT, **HEADS),
        vision_config=hf.CLIPVisionConfig(**vision, image_size=224, patch_size=14),
        image_token_index=IMAGE_TOKEN,
    )
    model = hf.LlavaForConditionalGeneration(config)

    def loss(ids, pixels):
        return model(input_ids=ids, pixel_values=pixels, labels=ids, use_cache=False).loss

    return model, loss, lambda: (prompt(256), torch.randn(1, 3, 224, 224))


def esmfold():
    from transformers.models.esm.configuration_esm import get_default_vocab_list

    structure = {"sequence_dim": 64, "pairwise_dim": 32, "num_heads_ipa": 4, "num_blocks": 2}
    widths = {"sequence_state_dim": 64, "pairwise_state_dim": 32, "sequence_head_width": 16}
    trunk = widths | {
        "pairwise_head_width": 8,
        "num_blocks": 2,
        "max_recycles": 2,
        "structure_module": structure,
    }
    config = hf.EsmConfig(
        **TEXT | {"vocab_size": 33, "hidden_size": 64},
        num_attention_heads=4,
        pad_token_id=1,
        mask_token_id=32,
        position_embedding_type="rotary",
        is_folding_model=True,
        vocab_list=get_default_vocab_list(),
        esmfold_config={"trunk": trunk, "fp16_esm": False},
    )
    model = hf.EsmForProteinFolding(config)
    return model, lambda ids: model(ids).positions.square().mean(), lambda: (torch.randint(20, (1, 96)),)


def wan():
    import diffusers

    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "text_dim": 32, "freq_dim": 32}
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        transformer=diffusers.WanTransformer3DModel(**sizes, ffn_dim=384, num_layers=2),
        vae=diffusers.AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1).eval(),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )
    pipeline.set_progress_bar_config(disable=True)

    def video(text, latents):
        shape = {"height": 128, "width": 128, "num_frames": 9, "num_inference_steps": 3, "output_type": "pt"}
        return pipeline(prompt_embeds=text, negative_prompt_embeds=-text, latents=latents, **shape).frames

    return pipeline.transformer, video, lambda: (torch.randn(1, 16, 32), torch.randn(1, 16, 3, 16, 16))


def with_numpy():
    """No guess gets past this gap, so each call is recorded again."""
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, **HEADS))

    def clipped(layer, arguments, hidden):
        return hidden.clamp(max=float(np.quantile(hidden.detach().numpy(), 0.99)))

    model.model.layers[1].register_forward_hook(clipped)
    return model, lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss, lambda: (prompt(0),)


MODELS = {"Qwen2.5-VL": qwen, "LLaVA": llava, "ESMFold": esmfold, "Wan": wan, "Llama with NumPy": with_numpy}


def step(function, arguments):
    began = time.thread_time()
    result = function(*arguments)
    if result.requires_grad:
        result.backward()
    return result.detach(), time.thread_time() - began


def peak_of(function, arguments):
    with snugfit.watch() as usage:
        step(function, arguments)
    return usage.peak_bytes


def row(name):
    torch.manual_seed(0)
    model, plain, inputs = MODELS[name]()
    model.eval()
    step(plain, inputs())
    peak = peak_of(plain, inputs())
    fitted = snugfit.fit(plain, int(SHARE * peak))
    first = sum(step(fitted, inputs())[1] for _ in range(WARM_UP))
    rounds = []
    for _ in range(ROUNDS):  # In turns, so that other work on the machine slows both alike.
        arguments = inputs()
        (expected, theirs), (found, ours) = step(plain, arguments), step(fitted, arguments)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
        rounds.append((theirs, ours))
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    times = f"{theirs * 1e3:,.0f} | {ours * 1e3:,.0f} | {ours / theirs:.2f} | {first:.1f}"
    return f"| {name} | {peak / MIB:.0f} | {peak_of(fitted, inputs()) / MIB:.0f} | {times} |"


def main(arguments):
    parts = [each for each in arguments if each != "--training"]
    torch.set_num_threads(1)
    torch.set_grad_enabled("--training" in arguments)
    warnings.simplefilter("ignore", UserWarning)
    print("| Model | plain MiB | fitted MiB | plain ms | fitted ms | ratio | first two calls s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in MODELS:
        if not parts or any(part in name for part in parts):
            print(row(name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
