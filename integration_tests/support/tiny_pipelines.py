"""Real diffusers pipelines with few, random weights, and tokenizers that need no files."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<unk>", "a", "cat", "dog", "on", "the", "moon"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", model_max_length=11
    )


def clip(cls=transformers.CLIPTextModel, width=32):
    sizes = {"hidden_size": width, "intermediate_size": 1024, "projection_dim": width, "vocab_size": 101}
    tokens = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 11}
    return cls(transformers.CLIPTextConfig(**sizes, **tokens, num_hidden_layers=2, num_attention_heads=2))


def t5(cls=transformers.T5EncoderModel):
    return cls(cls.config_class(vocab_size=4001, d_model=32, d_kv=8, d_ff=1024, num_layers=1, num_heads=2))


def image_vae(**options):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(
        **blocks, block_out_channels=(8, 8), norm_num_groups=2, mid_block_add_attention=False, **options
    )


def unet(scale, **options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32 * scale, 64 * scale),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        **options,
    )


def stable_diffusion(scale):
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = image_vae(), clip(), tokenizer(), unet(scale, cross_attention_dim=32), scheduler, None, None
    return diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False)


def sdxl(scale):
    added = {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80}
    return diffusers.StableDiffusionXLPipeline(
        image_vae(),
        clip(),
        clip(transformers.CLIPTextModelWithProjection),
        tokenizer(),
        tokenizer(),
        unet(scale, cross_attention_dim=64, addition_embed_type="text_time", **added),
        diffusers.EulerDiscreteScheduler(steps_offset=1),
    )


def flux(scale):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=8 * scale,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), image_vae(shift_factor=0.1)
    return diffusers.FluxPipeline(scheduler, vae, clip(), tokenizer(), t5(), tokenizer(), transformer)


def wan(scale):
    """With two denoisers, as in Wan 2.2."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "freq_dim": 32}
    first, second = (
        diffusers.WanTransformer3DModel(**sizes, ffn_dim=2048 * scale**2, num_layers=2, rope_max_seq_len=32)
        for _ in "12"
    )
    return diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=t5(transformers.UMT5EncoderModel),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=0),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=first,
        transformer_2=second,
        boundary_ratio=0.7,
    )


ARGUMENTS = {
    "StableDiffusionPipeline": {"height": 16, "width": 16},
    "StableDiffusionXLPipeline": {"height": 16, "width": 16},
    "FluxPipeline": {"height": 16, "width": 16, "max_sequence_length": 11},
    "WanPipeline": {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 11},
}


def built(family, device="cpu"):
    """On the CPU, with the same weights each time. Those for a card are larger than cuDNN's workspaces."""
    torch.manual_seed(0)
    pipeline = family(1 if device == "cpu" else 5)
    for module in modules(pipeline):
        module.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def modules(pipeline):
    return [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]


def weight_bytes(*models):
    return sum(weight.nbytes for model in models for weight in model.parameters())


def picture(pipeline, seed_on="cpu", **arguments):
    usual = {"prompt": "a cat on the moon", "num_inference_steps": 3, "output_type": "np"}
    usual |= ARGUMENTS.get(type(pipeline).__name__, {})
    usual["generator"] = torch.Generator(seed_on).manual_seed(1)
    return pipeline(**usual | arguments)[0]
