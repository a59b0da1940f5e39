"""Each builder gives a model, and a function of no arguments that calls it and returns one tensor."""

from functools import partial

import torch

VOCABULARY, BATCH, TOKENS = 1009, 4, 251
DECODERS = """
llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe gemma gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj
gpt_bigcode opt bloom falcon mpt olmo olmo2 olmoe granite cohere stablelm starcoder2 persimmon nemotron glm4
smollm3 helium codegen xglm biogpt ctrl exaone4 arcee seed_oss ernie4_5
""".split()  # noqa: SIM905
ENCODERS = """
bert roberta albert distilbert electra deberta-v2 modernbert mpnet xlm-roberta roformer convbert esm
megatron-bert data2vec-text ernie
""".split()  # noqa: SIM905
TRANSLATORS = "t5 mt5 umt5 bart mbart pegasus marian blenderbot-small m2m_100".split()  # noqa: SIM905
IMAGES = "vit data2vec-vision beit dinov2 ijepa vit_msn".split()  # noqa: SIM905
TIMM = {
    "resnet10t": {},
    "test_resnet": {},
    "ghostnet_050": {},
    "regnetx_002": {},
    "regnety_002": {},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "mnasnet_small": {},
    "lcnet_050": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_byobnet": {},
    "test_convnext": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "test_mambaout": {},
    "dla46_c": {},
    "test_vit": {"img_size": 128},
    "gmlp_ti16_224": {"img_size": 128},
    "efficientvit_b0": {},
    "edgenext_xx_small": {},
    "swin_tiny_patch4_window7_224": {"img_size": 128, "window_size": 4, "depths": (2, 2), "embed_dim": 24},
    "mobilevit_xxs": {},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
    "xcit_nano_12_p16_224": {"depth": 2},
    "cait_xxs24_224": {"img_size": 128, "depth": 2},
    "eva02_tiny_patch14_224": {"img_size": 128, "patch_size": 8, "depth": 2},
}

_SIZES = {
    "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim": 64,
    "intermediate_size n_inner d_ff ffn_dim dff hidden_dim encoder_ffn_dim decoder_ffn_dim": 256,
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size": 128,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "attention_heads num_experts num_local_experts": 4,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv": 16,
    "rotary_dim patch_size": 8,
    "vocab_size decoder_vocab_size": VOCABULARY,
    "max_position_embeddings n_positions": 512,
    "image_size": 96,
    "pad_token_id": 1,
    "bos_token_id eos_token_id forced_eos_token_id cls_token_id sep_token_id": 2,
    "use_cache": False,
}


def _small_config(kind):
    import transformers

    cls = transformers.CONFIG_MAPPING[kind]
    known = cls().to_dict()
    sizes = {name: size for names, size in _SIZES.items() for name in names.split() if name in known}
    rates = {name: 0.0 for name, value in known.items() if "drop" in name and isinstance(value, float)}
    return cls(**sizes, **rates, **{"decoder_start_token_id": 2} if kind in TRANSLATORS else {})


def _text(kind, task):
    import transformers

    model = getattr(transformers, f"AutoModelFor{task}").from_config(_small_config(kind))
    tokens = torch.randint(3, VOCABULARY, (BATCH, TOKENS))
    mask = torch.ones_like(tokens)
    mask[0, 200:] = 0
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


def _image(kind):
    import transformers

    model = transformers.AutoModelForImageClassification.from_config(_small_config(kind))
    images = torch.randn(16, 3, 96, 96)
    return model, lambda: model(pixel_values=images).logits


def _timm(name, options):
    import timm

    model, images = timm.create_model(name, num_classes=10, **options), torch.randn(16, 3, 128, 128)
    return model, lambda: model(images)


def _diffusers(name, config, inputs):
    import diffusers

    model, given = getattr(diffusers, name)(**config), inputs()
    return model, lambda: model(**given, return_dict=False)[0]


def _blocks(down, up, **more):
    return {"down_block_types": down, "up_block_types": up, "block_out_channels": (32, 32), **more}


def _inputs(time=True, **shapes):
    found = {name: torch.randn(shape) for name, shape in shapes.items()}
    return found | ({"timestep": torch.full((len(next(iter(found.values()))),), 7)} if time else {})


_CODER = _blocks(("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2, layers_per_block=1)
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_IMAGE = partial(_inputs, time=False, sample=(4, 3, 64, 64))
_LATENTS = {"hidden_states": (4, 4, 48, 48), "encoder_hidden_states": (4, 11, 32)}
DIFFUSERS = {
    "UNet2DModel": (
        _blocks(("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D"), layers_per_block=1),
        partial(_inputs, sample=(4, 3, 48, 48)),
    ),
    "UNet2DConditionModel": (
        _blocks(("DownBlock2D", "CrossAttnDownBlock2D"), ("CrossAttnUpBlock2D", "UpBlock2D"))
        | {"layers_per_block": 1, "cross_attention_dim": 32},
        partial(_inputs, sample=(4, 4, 48, 48), encoder_hidden_states=(4, 11, 32)),
    ),
    "AutoencoderKL": (_CODER, _IMAGE),
    "VQModel": (_CODER, _IMAGE),
    "DiTTransformer2DModel": (
        _HEADS | {"sample_size": 48, "num_embeds_ada_norm": 10},
        lambda: _inputs(hidden_states=(4, 4, 48, 48)) | {"class_labels": torch.arange(4)},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | {"sample_size": 48, "cross_attention_dim": 32, "use_additional_conditions": False},
        partial(_inputs, **_LATENTS),
    ),
    "SD3Transformer2DModel": (
        _HEADS
        | {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 32}
        | {"caption_projection_dim": 32, "pooled_projection_dim": 32},
        partial(_inputs, **_LATENTS, pooled_projections=(4, 32)),
    ),
    "FluxTransformer2DModel": (
        _HEADS
        | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 32}
        | {"pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)},
        partial(
            _inputs,
            **_LATENTS | {"hidden_states": (4, 576, 4), "pooled_projections": (4, 32)},
            img_ids=(576, 3),
            txt_ids=(11, 3),
        ),
    ),
    "WanTransformer3DModel": (
        _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 128},
        partial(_inputs, **_LATENTS | {"hidden_states": (4, 4, 3, 28, 28)}),
    ),
    "CogVideoXTransformer3DModel": (
        _HEADS
        | {"in_channels": 4, "out_channels": 4, "text_embed_dim": 32, "time_embed_dim": 32}
        | {"sample_width": 28, "sample_height": 28, "sample_frames": 9, "max_text_seq_length": 11},
        partial(_inputs, **_LATENTS | {"hidden_states": (4, 3, 4, 28, 28)}),
    ),
}

ZOO = {
    **{f"transformers {each}": partial(_text, each, "CausalLM") for each in DECODERS},
    **{f"transformers {each}": partial(_text, each, "MaskedLM") for each in ENCODERS},
    **{f"transformers {each}": partial(_text, each, "Seq2SeqLM") for each in TRANSLATORS},
    **{f"transformers {each}": partial(_image, each) for each in IMAGES},
    **{f"timm {name}": partial(_timm, name, options) for name, options in TIMM.items()},
    **{f"diffusers {name}": partial(_diffusers, name, *rest) for name, rest in DIFFUSERS.items()},
}
