"""A fitted step under autocast and a gradient scaler."""

import copy

import pytest
import torch
from torch import nn

import snugfit
from training_net import WIDTH, Net, batch, tight

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_scaler(dtype, device):
    """The loss is so small that its gradients underflow in float16 unless the scale reaches them."""
    exact, x = Net(lambda: nn.LayerNorm(WIDTH), device), batch(device, torch.float32)
    plain, model = (copy.deepcopy(exact).float() for _ in range(2))
    (exact(x.double()) * 1e-4).backward()
    with torch.autocast(device, dtype):
        budget = tight(plain, x, 0.5)
    errors = []
    for owner, limit in ((plain, None), (model, budget)):
        run = snugfit.fit(lambda x, owner=owner: owner(x).float() * 1e-4, limit or "8GiB")
        scaler, optimizer = torch.amp.GradScaler(device, 2.0**22), torch.optim.SGD(owner.parameters(), 0)
        with snugfit.watch(limit, device=device):
            with torch.autocast(device, dtype):
                loss = run(x)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        pairs = zip(owner.parameters(), exact.parameters(), strict=True)
        errors.append(torch.cat([(ours.grad - theirs.grad).flatten() for ours, theirs in pairs]).norm())
    assert errors[1] <= 2 * errors[0]
    assert errors[0] < 0.05 * torch.cat([each.grad.flatten() for each in exact.parameters()]).norm()


def test_an_autocast_that_decorates_is_guarded_by_its_settings_alone(asked):
    """Accelerate wraps a model so. Calls that fit run as they are, between those that have a plan."""
    layers, cast = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)), torch.autocast("cpu")
    fitted = snugfit.fit(cast(layers.forward), "1MiB")
    with torch.no_grad():
        for rows in (3001, 7, 2003, 11, 2999, 13):
            torch.testing.assert_close(fitted(x := torch.randn(rows, 8)), torch.autocast("cpu")(layers)(x))
        assert snugfit.report(fitted).traces == 2
        cast.fast_dtype = torch.float16
        assert fitted(torch.randn(3001, 8)).dtype == torch.float16


@pytest.mark.parametrize("selects", [False, True])
def test_an_autocast_inside_another_leaves_no_traced_cast_in_the_cache(selects):
    """The cache lasts until the outer one ends. A trainer has one around accelerate's."""
    layers, x = nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8)), torch.randn(3001, 8)
    cast = torch.autocast("cpu")(layers.forward)

    def loss(x):
        return (cast(x[x[:, 0] > 0]) if selects else cast(x)).float().square().mean()

    def gradients(run):
        with torch.autocast("cpu"):
            total = run(x) + layers(x[:2]).mean()
            assert torch.is_autocast_cache_enabled()
        return torch.autograd.grad(total, layers[0].weight)[0]

    found, expected = gradients(snugfit.fit(loss, "2MiB")), gradients(loss)
    assert (found - expected).norm() <= 2e-2 * expected.norm()
