import json

import pytest
import torch
import transformers as hf

import snugfit
from snugfit_transformers._plugin import snugfit_model_source

SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
CASES = {
    "LlamaForCausalLM": (lambda: hf.LlamaConfig(vocab_size=99, dtype="bfloat16", **SMALL), {"tokens"}),
    "ViTForImageClassification": (lambda: hf.ViTConfig(image_size=32, **SMALL), {"height", "width"}),
    "T5ForConditionalGeneration": (
        lambda: hf.T5Config(vocab_size=99, d_model=16, d_ff=32, num_layers=1),
        {"tokens", "decoder_tokens"},
    ),
    "WhisperForConditionalGeneration": (lambda: hf.WhisperConfig(**WHISPER), {"frames", "decoder_tokens"}),
    "Wav2Vec2ForCTC": (lambda: hf.Wav2Vec2Config(conv_dim=[4] * 7, **SMALL), {"samples"}),
}


def source_of(config, folder, architecture=None):
    config.architectures = architecture and [architecture]
    config.save_pretrained(folder)
    return snugfit_model_source(f"hf:{folder}")


@pytest.mark.parametrize("architecture", CASES)
def test_the_saved_architecture_runs_on_its_inputs(architecture, tmp_path):
    config, sizes = CASES[architecture]
    source = source_of(config(), tmp_path, architecture)
    assert set(source.sizes) == {"batch", *sizes}
    model, (args, kwargs) = source.build(), source.make_inputs({**source.sizes, "batch": 3})
    with torch.no_grad():
        logits = model(*args, **kwargs).logits
    assert (type(model).__name__, len(logits)) == (architecture, 3)
    assert logits.dtype == (config().dtype or torch.float32)
    assert source.load is None
    if architecture != "Wav2Vec2ForCTC":
        with torch.no_grad():
            assert model(*args, **kwargs, **source.make_labels(args, kwargs)).loss > 0


def test_a_large_model_is_estimated_with_no_memory(tmp_path):
    source = source_of(hf.LlamaConfig(num_hidden_layers=2, dtype="bfloat16"), tmp_path, "LlamaForCausalLM")
    with snugfit.watch("1MiB"), torch.no_grad():
        with torch.device("meta"):
            model, (args, kwargs) = source.build(), source.make_inputs({"batch": 1, "tokens": 2048})
        estimate = snugfit.estimate(model, args, kwargs, device="cuda")
    assert estimate.verified
    assert estimate.parameter_bytes == 2 * model.num_parameters()
    assert estimate.peak_bytes > 2048 * 32000 * 2


def test_gpt2_names_its_loss_so_that_nothing_warns(tmp_path):
    source = source_of(hf.GPT2Config(n_layer=1, n_embd=12, vocab_size=9), tmp_path, "GPT2LMHeadModel")
    model = source.build()
    assert model.loss_type == "ForCausalLM"
    assert model.loss_function is hf.GPT2LMHeadModel(model.config).loss_function


def test_a_folder_under_the_home_folder_and_one_with_no_configuration(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hf.BertConfig(**SMALL).save_pretrained(tmp_path / "bert")
    assert "tokens" in snugfit_model_source("hf:~/bert").sizes
    with pytest.raises(snugfit.SnugfitError, match=r"has no config\.json"):
        snugfit_model_source("hf:~")


def test_an_address_on_the_hub_is_read_as_its_name(monkeypatch):
    def unreachable(name):
        raise OSError("offline")

    monkeypatch.setattr(hf.PreTrainedConfig, "get_config_dict", unreachable)
    with pytest.raises(snugfit.SnugfitError, match="of hf:a/b cannot be read"):
        snugfit_model_source("hf:https://huggingface.co/a/b/tree/main")


def test_with_no_saved_architecture_the_base_model_is_built(tmp_path):
    assert type(source_of(hf.BertConfig(**SMALL), tmp_path).build()) is hf.BertModel


def test_names(tmp_path):
    assert snugfit_model_source("evoformer") is None
    with pytest.raises(snugfit.SnugfitError, match=r"config\.json"):
        snugfit_model_source(f"hf:{tmp_path}")


def test_the_plugin_is_found_by_its_entry_point():
    from importlib.metadata import entry_points

    assert (
        entry_points(group="snugfit")["snugfit-transformers"].load().snugfit_model_source
        is snugfit_model_source
    )


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
def test_a_head_gets_its_labels_and_runs_at_the_stated_maximum(task, tmp_path):
    config = hf.RobertaConfig(vocab_size=99, max_position_embeddings=34, **SMALL)
    source = source_of(config, tmp_path, f"RobertaFor{task}")
    assert (source.length, source.max_sizes) == ("tokens", {"tokens": 32})
    args, kwargs = source.make_inputs({"batch": 2, "tokens": 32})
    assert source.build()(**kwargs, **source.make_labels(args, kwargs)).loss > 0


def test_saved_weights_are_loaded_only_when_asked_for(tmp_path):
    saved = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=99, **SMALL))
    saved.save_pretrained(tmp_path)
    source = snugfit_model_source(f"hf:{tmp_path}")
    assert torch.equal(source.load().lm_head.weight, saved.lm_head.weight)
    assert not torch.equal(source.build().lm_head.weight, saved.lm_head.weight)


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_a_repositorys_code_runs_only_when_trusted(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path / "cache")
    marker, classes = (
        tmp_path / "ran",
        {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    )
    (tmp_path / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    settings = {"model_type": model_type, "auto_map": classes, "vocab_size": 99, **SMALL}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    source = snugfit_model_source(f"hf:{tmp_path}")
    if model_type == "own":
        with pytest.raises(snugfit.SnugfitError, match="--trust-remote-code"):
            source.build()
    else:
        assert type(source.build()) is hf.LlamaModel
    assert not marker.exists()
    trusted = source.with_remote_code()
    assert (type(trusted.build()).__name__, marker.exists()) == ("OwnModel", True)
    assert trusted.make_labels is not None


def test_a_kernel_from_the_hub_counts_as_remote_code(tmp_path):
    settings = {"model_type": "llama", "attn_implementation": "someone/kernel", **SMALL}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(snugfit.SnugfitError, match="--trust-remote-code"):
        snugfit_model_source(f"hf:{tmp_path}").build()
