"""What the command is told of a folder that is no whole pipeline."""

import json
import shutil

import pytest

pytest.importorskip("diffusers")

import tiny_pipelines
from snugfit import SnugfitError
from snugfit_diffusers._source import source_for


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    tiny_pipelines.built(tiny_pipelines.stable_diffusion).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "pipeline", ignore=shutil.ignore_patterns("*.safetensors"))


def edit(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize("part", ["unet", "text_encoder", "tokenizer"])
def test_a_missing_component_is_named(folder, part):
    shutil.rmtree(folder / part)
    with pytest.raises(SnugfitError, match=f"lists a {part}, but"):
        source_for(str(folder))


@pytest.mark.parametrize(
    ("text", "message"),
    [("{oops", "is not valid JSON"), ("[]", "holds no JSON"), ("{}", "has no _class_name")],
)
def test_a_broken_index_is_named(folder, text, message):
    (folder / "model_index.json").write_text(text)
    with pytest.raises(SnugfitError, match=f"model_index.json {message}"):
        source_for(str(folder))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"_class_name": "FuturePipeline"}, "FuturePipeline, .* Upgrade diffusers"),
        ({"unet": ["diffusers", "FutureUNet"]}, "The unet .* FutureUNet, .* Upgrade diffusers"),
        ({"_class_name": "StableDiffusionImg2ImgPipeline"}, "needs a picture"),
    ],
)
def test_a_class_that_cannot_be_used_is_explained(folder, settings, message):
    edit(folder / "model_index.json", **settings)
    with pytest.raises(SnugfitError, match=message):
        source_for(str(folder))


@pytest.mark.parametrize(
    ("path", "message"),
    [("unet", "Did you mean"), ("model_index.json", "Did you mean"), ("absent", "There is no folder")],
)
def test_a_path_that_is_nearly_right(saved, path, message):
    with pytest.raises(SnugfitError, match=message):
        source_for(str(saved / path))


def test_weights_that_were_saved_quantised_get_a_warning(folder):
    edit(folder / "unet" / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.warns(UserWarning, match="unet were saved quantised"):
        source_for(str(folder))


def test_an_optional_preprocessor_of_a_former_class_is_left_out(folder):
    edit(folder / "model_index.json", feature_extractor=["transformers", "FormerFeatureExtractor"])
    assert set(source_for(str(folder)).others) == {"text_encoder", "vae"}
