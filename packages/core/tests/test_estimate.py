import copy

import pytest
import torch
from torch import nn

import snugfit

pytestmark = pytest.mark.usefixtures("inference")

MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)), (1009, 8)),
    "pairs": (lambda: lambda x: (x[:, None] - x).square().sum(-1).topk(3).values, (301, 8)),
    "norm": (lambda: nn.Sequential(nn.LayerNorm(64), nn.Softmax(-1), nn.Linear(64, 64)), (7, 601, 64)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_peak_is_within_a_tenth_of_measured(name, device):
    build, shape = MODELS[name]
    with torch.device(device):  # On CUDA the estimate allows each large block 1 MiB more.
        model, x = build(), torch.randn(shape[0] * (1 if device == "cpu" else 32), *shape[1:])
    model(x)
    with snugfit.watch(device=device) as usage:
        model(x)
    assert usage.peak_bytes <= snugfit.estimate(model, (x,)).peak_bytes <= 1.1 * usage.peak_bytes


def test_parameters_work_and_the_table(wide):
    estimate = snugfit.estimate(wide, (torch.randn(1009, 8),))
    assert estimate.parameter_bytes == 4 * (2 * 8 * 512 + 512 + 8)
    assert estimate.flops == pytest.approx(2 * 2 * 1009 * 8 * 512, rel=0.1)
    assert estimate.verified
    assert "float32[1009, 512]" in repr(estimate)


@torch.enable_grad()
def test_a_training_step_is_itemised(wide):
    x, saved = torch.randn(1009, 8), {}

    def loss(x):
        return wide(x).square().mean()

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    estimate = snugfit.estimate(loss, (x,))
    with snugfit.watch() as usage, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(x).backward()
    assert usage.peak_bytes <= estimate.peak_bytes <= 1.05 * usage.peak_bytes
    given = {tensor.data_ptr() for tensor in (x, *wide.parameters())}
    assert estimate.saved_bytes == sum(size for address, size in saved.items() if address not in given)
    assert estimate.gradient_bytes == sum(weight.grad.nbytes for weight in wide.parameters())
    assert 1009 * 512 * 4 <= estimate.backward_bytes <= estimate.peak_bytes
    assert estimate.flops > 2.4 * 2 * 2 * 1009 * 8 * 512
    assert "saved for backward" in repr(estimate)
    assert snugfit.estimate(loss, (x,)).gradient_bytes == 0


@torch.enable_grad()
def test_a_tensor_that_autograd_saves_only_for_its_shape_counts():
    def shuffle(x, order):
        for _ in range(8):
            x = torch.empty_like(x).index_copy_(0, order, x * 2)
        return x.sum()

    inputs = torch.randn(509, 64, requires_grad=True), torch.randperm(509)
    estimate = snugfit.estimate(shuffle, inputs)
    with snugfit.watch() as usage:
        shuffle(*inputs).backward()
    assert usage.peak_bytes <= estimate.peak_bytes <= 1.6 * usage.peak_bytes


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "amsgrad, fused": lambda weights: torch.optim.Adam(weights, amsgrad=True, fused=True),
    "SGD": torch.optim.SGD,
    "momentum": lambda weights: torch.optim.SGD(weights, momentum=0.9),
    "Adagrad": torch.optim.Adagrad,
    "Adafactor": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@torch.enable_grad()
def test_an_optimizers_state_is_what_a_step_leaves(name, wide):
    wide.up.bias.requires_grad_(False)
    x, optimizer = torch.randn(9, 8), OPTIMIZERS[name](wide.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    before = copy.deepcopy((optimizer.state_dict(), wide.state_dict()))
    found = [snugfit.estimate(wide, (x,), optimizer=each) for each in (OPTIMIZERS[name], optimizer)]
    torch.testing.assert_close(
        (optimizer.state_dict()["state"], wide.state_dict()), (before[0]["state"], before[1])
    )
    wide(x).sum().backward()
    optimizer.step()
    states = [optimizer.state[weight] for weight in wide.parameters() if weight.requires_grad]
    real = sum(each.nbytes for state in states for each in state.values() if each is not None and each.ndim)
    assert [each.optimizer_bytes for each in found] == [real, real]
    assert "optimizer state" in repr(found[0])


def test_an_optimizer_that_cannot_be_stepped_is_named(wide):
    x = torch.randn(9, 8)
    assert snugfit.estimate(wide, (x,)).optimizer_bytes is None
    with pytest.raises(snugfit.SnugfitError, match="closure"):
        snugfit.estimate(wide, (x,), optimizer=torch.optim.LBFGS)
    with pytest.raises(TypeError, match=r"torch\.optim\.AdamW"):
        snugfit.estimate(wide, (x,), optimizer="adam")


def test_a_meta_model_gives_the_figures_of_a_real_one(wide):
    x, meta = torch.randn(1009, 8), copy.deepcopy(wide).to("meta")
    assert snugfit.estimate(meta, (x.to("meta"),)) == snugfit.estimate(wide, (x,))
    assert type(meta.up.weight) is nn.Parameter


def test_a_terabyte_call_on_an_absent_gpu_allocates_nothing(wide):
    with snugfit.watch("64KiB"):
        estimate = snugfit.estimate(wide, (torch.empty(1 << 28, 8, device="meta"),), device="cuda")
    assert estimate.peak_bytes == pytest.approx(2 * (1 << 28) * 512 * 4, rel=0.02)
    assert "cuda" in repr(estimate)


def test_what_cannot_be_traced_is_reported(wide):
    with pytest.warns(UserWarning, match="incomplete.*nonzero"):
        assert not snugfit.estimate(lambda x: wide(x).nonzero(), (torch.randn(9, 8),)).verified
    with pytest.raises(snugfit.SnugfitError, match="cannot be estimated"):
        snugfit.estimate(wide, ())
    with pytest.raises(TypeError, match="kwargs"):
        snugfit.estimate(wide, {"x": torch.randn(9, 8)})
    with pytest.raises(TypeError, match="in one tuple"):
        snugfit.estimate(torch.add, torch.randn(9, 8), torch.randn(9, 8))
