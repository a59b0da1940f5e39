"""The facts that `MetaInfoProp` gives a graph."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import snugfit
from snugfit.plugin import TensorMetadata
from snugfit_fx_tracing import symbolic_trace
from snugfit_meta_prop import MetaInfoProp

aten = torch.ops.aten


def facts_by_operator(module):
    return {node.target: node.meta["facts"] for node in module.graph.nodes}


@torch.no_grad()
def test_each_node_gets_its_metadata_storage_and_temporaries():
    def model(x):
        turned = x.exp().T
        turned[1:].mul_(2)
        return turned.softmax(-1)

    module = symbolic_trace(model, {"x": torch.empty(3, 5000)})
    MetaInfoProp(module).run()
    facts = facts_by_operator(module)
    made, turned, softmax = facts[aten.exp.default], facts[aten.permute.default], facts[aten.softmax.int]
    assert turned.value == TensorMetadata((5000, 3), (1, 5000), torch.float32, torch.device("cpu"))
    assert (made.allocated_bytes, turned.allocated_bytes) == (60000, 0)
    assert turned.storage is made.storage is not softmax.storage
    assert facts[aten.mul_.Tensor].writes == (made.storage,)
    # It copies a transposed input, through a buffer of 60 × 60.
    assert softmax.cost.temporary_bytes == pytest.approx(60000 + 14400, abs=512)


@torch.no_grad()
def test_the_peak_follows_pythons_variables_and_matches_a_measurement(device):
    def holding(x):
        first = x + 1
        second = first * 2
        return (second - 1) * 3

    def releasing(x):
        return ((x + 1) * 2 - 1) * 3

    x = torch.randn(100_003, device=device)
    for model, tensors in ((holding, 4), (releasing, 2)):
        facts = MetaInfoProp(symbolic_trace(model, {"x": x})).run()
        with snugfit.watch(device=device) as usage:
            model(x)
        assert round(usage.peak_bytes / x.nbytes) == tensors
        assert usage.peak_bytes <= facts.peak_bytes == max(facts.timeline) <= 1.01 * usage.peak_bytes


@torch.no_grad()
def test_flops_agree_with_torchs_counter():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(2), nn.Linear(100, 7)
    )
    x = torch.randn(2, 3, 11, 11)
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert MetaInfoProp(symbolic_trace(model, {"input": x})).run().flops == counter.get_total_flops()


@torch.no_grad()
def test_another_device_needs_no_card():
    module = symbolic_trace(lambda x: x * 2, {"x": torch.empty(3, device="meta")})
    assert MetaInfoProp(module, device="cuda").run().peak_bytes == 512


def test_a_graph_of_modules_is_refused_with_advice():
    with pytest.raises(snugfit.SnugfitError, match="meta_args"):
        MetaInfoProp(symbolic_trace(nn.Sequential(nn.Linear(2, 2)))).run()


@torch.enable_grad()
def test_with_gradients_on_it_follows_the_whole_step():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1)),
        torch.randn(999, 8),
    )
    facts = MetaInfoProp(symbolic_trace(model, {"input": x})).run()
    with snugfit.watch() as usage:
        model(x).sum().backward()
    assert usage.peak_bytes <= facts.peak_bytes == max(facts.step.eager.timeline) <= 1.05 * usage.peak_bytes
    assert facts.step.saved_bytes == 999 * 512 * 4


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", ["convolution", "lstm", "exact"])
def test_the_measured_peak_lies_between_the_least_and_the_predicted(name, trains, device):
    layer, shape = {
        "convolution": (nn.Conv2d(32, 48, 3), (2, 32, 40, 40)),
        "lstm": (nn.LSTM(64, 96), (50, 40, 64)),
        "exact": (nn.Tanh(), (700, 500)),
    }[name]
    layer, x = layer.to(device), torch.randn(shape, device=device, requires_grad=trains)

    def model(x):
        return (layer(x)[0] if name == "lstm" else layer(x)).sum()

    with torch.set_grad_enabled(trains):
        facts = MetaInfoProp(symbolic_trace(model, {"x": x})).run()
        with snugfit.watch(device=device) as usage:
            model(x).backward() if trains else model(x)
    assert facts.least_peak_bytes - 2048 <= usage.peak_bytes <= facts.peak_bytes
    if name == "exact":
        assert facts.least_peak_bytes >= 0.99 * usage.peak_bytes
