import sys

import pytest
import torch

import snugfit
from snugfit_models._plugin import snugfit_model_source


@pytest.mark.parametrize(
    ("name", "shape", "has_weights"),
    [
        ("timm:test_resnet", (2, 3, 160, 160), True),
        ("torchvision:squeezenet1_1", (2, 3, 224, 224), False),
        ("torchvision:r3d_18", (2, 3, 16, 112, 112), False),
        ("torchvision:regnet_y_400mf", (2, 3, 224, 224), False),
        ("torchvision:lraspp_mobilenet_v3_large", (2, 3, 520, 520), False),
    ],
)
def test_a_model_is_built_with_no_weights_and_takes_its_own_size(name, shape, has_weights, monkeypatch):
    source = snugfit_model_source(name)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", None)
    with torch.device("meta"):
        model, ((images,), _) = source.build().eval(), source.make_inputs({**source.sizes, "batch": 2})
    assert all(each.is_meta for each in model.parameters())
    assert (images.shape, source.load is not None) == (shape, has_weights)
    with torch.no_grad():
        assert snugfit.estimate(model, images).peak_bytes > 0


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("timm:resnet5O", "timm:resnet50"),
        ("timm:resnet18.a1", "timm:resnet18.a1_in1k"),
        ("torchvision:vit_b16", "torchvision:vit_b_16"),
    ],
)
def test_an_unknown_name_gets_suggestions(name, suggestion):
    with pytest.raises(snugfit.SnugfitError, match=suggestion):
        snugfit_model_source(name)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(snugfit.SnugfitError, match="pip install timm"):
        snugfit_model_source("timm:resnet18")
