import copy
from functools import partial

import pytest
import torch
from torch import optim
from torch.testing import assert_close

import snugfit
from offload_models import net, offloaded, take_steps, tokens
from snugfit import SnugfitError

OPTIMIZERS = {
    "Adam": partial(optim.Adam, lr=1e-2, weight_decay=0.1),
    "amsgrad": partial(optim.AdamW, lr=1e-2, amsgrad=True, maximize=True, betas=(0.5, 0.6)),
    "fused": partial(optim.AdamW, lr=torch.tensor(1e-2), fused=True),
    "SGD": partial(optim.SGD, lr=0.1),
    "dampened": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "Nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
}
CLOSE = {"rtol": 1e-6, "atol": 1e-8, "check_device": False}


def double():
    return net(layers=3).double()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_and_state_are_torchs(name, device):
    (model, optimizer), plain = (
        offloaded(double(), OPTIMIZERS[name], device=device, device_budget="900KB"),
        double(),
    )
    reference = OPTIMIZERS[name](plain.to(device).parameters())
    assert model.offload_plan.host_bytes and isinstance(optimizer, type(reference))
    for each, its in ((model, optimizer), (plain, reference)):
        for step in range(5):
            each(tokens(step, device=device), skip=[1] * (step in (0, 3))).backward()
            its.step()
            its.zero_grad(set_to_none=step != 2)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], **CLOSE)


@pytest.mark.parametrize("name", ["Adam", "dampened"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_training_resumes_from_a_plain_optimizers_state(name, when):
    plain, model = double(), double()
    take_steps(plain, reference := OPTIMIZERS[name](plain.parameters()))
    model.load_state_dict(plain.state_dict())
    optimizer, saved = OPTIMIZERS[name](model.parameters(), lr=7.0), copy.deepcopy(reference.state_dict())
    if when == "before":
        optimizer.load_state_dict(saved)
    model, optimizer = snugfit.offload(model, optimizer, tokens(), device_budget="900KB")
    if when == "after":
        take_steps(model, optimizer, 1)
        model.load_state_dict(plain.state_dict())
        optimizer.load_state_dict(saved)
    take_steps(model, optimizer), take_steps(plain, reference)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("when", ["before", "after"])
def test_schedulers_hooks_closures_and_earlier_gradients(when):
    found = []
    for is_offloaded in (True, False):
        model, calls = double(), []
        optimizer = optim.AdamW(model.parameters())
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        schedule = partial(optim.lr_scheduler.OneCycleLR, optimizer, 0.05, 6)
        scheduler = schedule() if when == "before" else None
        model(tokens(9)).backward()
        if is_offloaded:
            model, same = snugfit.offload(model, optimizer, tokens(), device_budget="900KB")
            assert same is optimizer
        scheduler = scheduler or schedule()
        for _ in range(4):
            assert optimizer.step(lambda model=model: model(tokens()).backward() or 5) == 5
            scheduler.step()
            model.zero_grad()
        assert len(calls) == 4
        found.append(model.state_dict())
    assert_close(*found, **CLOSE)


def test_weights_outside_the_optimizer_or_frozen_later_stay():
    model, plain = double(), double()
    optimizer, reference = (optim.AdamW(each.blocks.parameters(), 1e-2) for each in (model, plain))
    model, optimizer = snugfit.offload(model, optimizer, tokens(), device_budget="900KB")
    for each, its in ((model, optimizer), (plain, reference)):
        for is_trained in (False, True):
            each.blocks[1].requires_grad_(is_trained)
            take_steps(each, its, 2)
    assert_close(model.state_dict(), plain.state_dict(), **CLOSE)
    assert_close(model.head.weight.grad.clone(), plain.head.weight.grad, **CLOSE)


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(SnugfitError, match=r"torch\.optim\.\w*\.?LBFGS cannot.*closure"):
        offloaded(net(), optim.LBFGS)
    with pytest.raises(SnugfitError, match="1 parameters that are not the model's"):
        offloaded(net(), lambda weights: optim.SGD([*weights, torch.ones(1, requires_grad=True)]))
    model, optimizer = offloaded(net(), optim.SGD)
    with pytest.raises(SnugfitError, match="Add every parameter group"):
        optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    with pytest.raises(SnugfitError, match="state_dict"):
        optimizer.state[model.head.weight]
    take_steps(other := net(), adam := optim.Adam(other.parameters()), 1)
    with pytest.raises(SnugfitError, match="exp_avg"):
        optimizer.load_state_dict(adam.state_dict())
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(SnugfitError, match="momentum_buffer"):
        optimizer.step()


def test_sparse_gradients_and_their_momentum():
    found = []
    for is_offloaded in (True, False):
        model = net(layers=1)
        model.embed.sparse = True
        take_steps(model, optimizer := optim.SGD(model.parameters(), 0.1, 0.9), 1)
        if is_offloaded:
            model, optimizer = snugfit.offload(model, optimizer, tokens())
        take_steps(model, optimizer)
        found.append(model.state_dict())
    assert_close(*found)
