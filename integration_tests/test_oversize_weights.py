"""A weight or gradient that is larger than the device's budget stays on the host."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import snugfit
from snugfit_elixir_chunk._runtime.oversize import OversizeWeight

AMPLE = "4GiB"
pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


class Words(nn.Module):
    def __init__(self, device, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        words, width = (120_011, 512) if device == "cuda" else (12_007, 96)
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.middle = nn.Sequential(nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, width))
        nn.init.normal_(self.table.weight, std=0.3)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return F.cross_entropy(self.head(self.middle(self.table(ids))), ids.roll(1))


def ids_for(device, count=7):
    return torch.randint(12_007, (count,), device=device)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_in_half_of_the_largest_weight(device, mode):
    model, ids = Words(device, is_tied=False), ids_for(device)
    budget, expected = model.table.weight.nbytes // 2, Words(device, is_tied=False).to(device)(ids)
    with snugfit.watch(budget, device=device), mode():
        fitted = snugfit.fit(model, device=device, device_budget=budget, host_budget=AMPLE)
        assert_close(fitted(ids), expected, rtol=1e-4, atol=1e-4)
    assert "read from the host in pieces" in repr(fitted.offload_plan)


@pytest.mark.parametrize(("is_tied", "dtype"), [(True, None), (False, None), (True, torch.bfloat16)])
def test_training_in_less_than_the_largest_gradient(device, is_tied, dtype):
    model, plain, batches = (
        Words(device, is_tied),
        Words(device, is_tied).to(device),
        [ids_for(device) for _ in "1234"],
    )
    optimizer, reference = (torch.optim.SGD(each.parameters(), 0.5, momentum=0.9) for each in (model, plain))
    budget, expected, found = (
        int(0.9 * model.table.weight.numel() * (dtype or torch.float32).itemsize),
        [],
        [],
    )
    for at, ids in enumerate(batches):
        (loss := plain(ids)).backward()
        expected.append(loss.item())
        if at != 1:
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
            reference.step()
            reference.zero_grad()
    with snugfit.watch(budget, device=device):
        options = {"device_budget": budget, "host_budget": AMPLE, "dtype": dtype, "max_grad_norm": 0.3}
        fitted = snugfit.fit(model, device=device, optimizer=optimizer, **options)
        for at, ids in enumerate(batches):
            (loss := fitted(ids)).backward()
            found.append(loss.item())
            if at != 1:
                optimizer.step()
                optimizer.zero_grad()
    assert_close(found, expected, rtol=2e-2 if dtype else 1e-4, atol=0)
    for name, start in Words(device, is_tied).named_parameters():
        ours, theirs = fitted.state_dict()[name] - start, plain.get_parameter(name).cpu() - start
        assert (ours - theirs).norm() < (3e-2 if dtype else 1e-3) * theirs.norm()


@torch.no_grad()
def test_such_a_weight_leaves_for_a_call_that_needs_its_room_and_comes_back():
    class Rows(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.scale = nn.Embedding(12_007, 96), nn.Linear(96, 96)

        def forward(self, ids):
            return self.scale(self.table(ids)).view(-1).sort().values.sum()

    model = Rows()
    small, large, budget = ids_for("cpu"), ids_for("cpu", 1500), int(1.2 * model.table.weight.nbytes)
    expected = {len(ids): model(ids) for ids in (small, large)}
    fitted, _ = snugfit.offload(model, None, small, device_budget=budget, host_budget=AMPLE)
    states = []
    for ids in (small, large, *[small] * 17):
        assert_close(fitted(ids), expected[len(ids)], rtol=1e-3, atol=1e-3)
        states.append("in pieces" in repr(fitted.offload_plan))
    assert (states[0], states[1], states[-1]) == (False, True, False)


PRODUCTS = {
    "linear": lambda w, x: F.linear(x.view(1, 5, 37), w, w[:, 0]),
    "from the right": lambda w, x: (x @ w.T) @ w,
    "from the left": lambda w, x: w @ x.T,
    "with a sum": lambda w, x: torch.addmm(x[:, 0], w, x.T, beta=0.5, alpha=2),
    "with itself": lambda w, x: w.T @ w,
    "no product": lambda w, x: w[3:9].sin() + w.sum(0),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_product_takes_it_in_pieces(device, name, mode):
    weight, x = torch.randn(101, 37, device=device), torch.randn(5, 37, device=device)
    with mode():
        found, expected = (PRODUCTS[name](w, x) for w in (OversizeWeight.of(weight, 4000), weight))
    assert type(found) is torch.Tensor and found.stride() == expected.stride()
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
