"""What a user's own code may do with an offloaded weight or its gradient."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit
from offload_models import engine_of, net, offloaded, take_steps, tokens
from snugfit import SnugfitError


def sgd(weights):
    return torch.optim.SGD(weights, 0.1)


@pytest.fixture
def pair(device):
    model, optimizer = offloaded(net(), sgd, device=device)
    return model, optimizer, net().to(device)


READS = {
    "norm": lambda w: w.norm(),
    "views": lambda w: w.T[3:9:2, ::5].unsqueeze(0).expand(2, -1, -1) * 1,
    "pieces": lambda w: torch.stack(w.detach().split(8, 1)[1:4]),
    "bytes": lambda w: w.detach()[1:].view(torch.int16) + 0,
    "reshape": lambda w: w.reshape(-1)[5:],
    "copying reshape": lambda w: w.T.reshape(-1),
    "no-op conversion": lambda w: w.to(w.dtype).contiguous(),
    "item": lambda w: torch.tensor(w[3, 4].item()),
    "list": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "data": lambda w: w.data,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reads_see_true_values_even_after_eviction(pair, mode, device):
    model, _, plain = pair
    with mode():
        found = {name: read(model.blocks[4].up.weight) for name, read in READS.items()}
        model(tokens(device=device))
        for name, read in READS.items():
            assert_close(found[name].clone(), read(plain.blocks[4].up.weight), msg=name)


def test_an_operator_may_read_more_weights_than_the_cache_holds(pair):
    model, _, plain = pair
    flatten = nn.utils.parameters_to_vector
    assert len(engine_of(model).bundles) > engine_of(model).cache.capacity
    assert torch.equal(flatten(model.parameters()), flatten(plain.parameters()))


def average_in(model, other):
    torch._foreach_lerp_(list(model.parameters()), list(other.parameters()), 0.25)


WRITES = {
    "in place": lambda m, _: m.blocks[3].up.weight.mul_(2).clamp_(-0.1, 0.1),
    "through a view": lambda m, _: m.embed.weight[3:5, ::2].zero_(),
    "by index": lambda m, _: m.head.weight.data.__setitem__([1, 4], 0.5),
    "data": lambda m, other: setattr(m.head.weight, "data", other.head.weight.detach().clone()),
    "out": lambda m, _: torch.add(m.blocks[0].up.bias, m.blocks[5].up.bias, out=m.blocks[2].up.bias),
    "init": lambda m, _: nn.init.constant_(m.blocks[5].norm.weight, 0.5),
    "foreach": average_in,
    "load_state_dict": lambda m, other: m.load_state_dict(other.state_dict()),
}


def test_writes_last(pair, device):
    model, optimizer, plain = pair
    other = net(seed=1).to(device)
    for name, write in WRITES.items():
        with torch.no_grad():
            write(model, other), write(plain, other)
        losses = take_steps(model, optimizer, 1, device)
        assert losses == pytest.approx(take_steps(plain, sgd(plain.parameters()), 1, device), 1e-5), name
        assert_close(model.state_dict(), plain.state_dict(), check_device=False, msg=name)


def test_a_penalty_outside_the_model_is_trained(pair, device):
    model, optimizer, plain = pair
    for each, its in ((model, optimizer), (plain, sgd(plain.parameters()))):
        (each(tokens(device=device)) + sum(w.square().sum() for w in each.parameters())).backward()
        its.step()
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_gradients_can_be_read_changed_and_cleared(pair, device):
    model, optimizer, plain = pair
    for each, its in ((model, optimizer), (plain, sgd(plain.parameters()))):
        assert each.head.weight.grad is None
        each(tokens(device=device)).backward()
        each.blocks[0].up.weight.grad = None
        each.blocks[1].up.weight.grad.zero_()
        each.blocks[2].up.weight.grad = each.blocks[3].up.weight.grad * 3
        each.blocks[3].up.weight.grad /= 2
        each.blocks[4].zero_grad()
        each(tokens(1, device=device), skip=[4]).backward()
        nn.utils.clip_grad_value_(each.parameters(), 0.05)
        its.step()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(None if ours.grad is None else ours.grad.clone(), theirs.grad)
    assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_a_gradient_kept_past_zero_grad_raises(pair, device):
    model, optimizer, _ = pair
    model(tokens(device=device)).backward()
    kept = model.head.weight.grad
    optimizer.zero_grad()
    with pytest.raises(SnugfitError, match=r"head\.weight\.grad was cleared"):
        kept.norm()


def test_hooks_on_weights_still_run():
    found = []
    for wrap in (lambda model: offloaded(model)[0], lambda model: model):
        model, seen = net(), []
        model.head.weight.register_hook(lambda gradient: gradient * 2)
        model.head.weight.register_post_accumulate_grad_hook(lambda w, seen=seen: seen.append(w.grad.clone()))
        wrap(model)(tokens()).backward()
        found.append(seen)
    assert len(found[0]) == 1
    assert_close(*found)


def test_a_step_between_the_passes_raises_as_it_does_plainly():
    model, optimizer = offloaded(net())
    model(tokens()).backward()
    loss = model(tokens())
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_training_goes_on_after_a_backward_pass_that_raised():
    def fail(_):
        raise KeyboardInterrupt

    (model, optimizer), plain = offloaded(net(), sgd), net()
    hook = model.blocks[2].up.bias.register_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        model(tokens()).backward()
    hook.remove()
    optimizer.zero_grad()
    assert take_steps(model, optimizer) == pytest.approx(take_steps(plain, sgd(plain.parameters())))


def test_what_would_lose_a_weight_is_refused():
    model, optimizer = offloaded(net("LoRA"))
    weight, frozen = model.head.weight, model.blocks[1].up.base.weight
    assert model.to("cpu").float() is model
    for message, action in [
        ("no address", weight.data_ptr),
        ("shape or storage", weight.data.t_),
        ("keeps its shape", lambda: setattr(weight, "data", torch.ones(3))),
        (r"\.half\(\) is refused", model.half),
        ("state_dict", lambda: copy.deepcopy(model)),
        ("state_dict", lambda: torch.save(optimizer, io.BytesIO())),
        ("offloaded already", lambda: snugfit.fit(model)),
        ("offloaded already", lambda: offloaded(model.blocks)),
        ("was frozen", lambda: (frozen.requires_grad_(), model(tokens()).backward())),
        ("keeps its shape", model.head.double),
        ("'head.weight' was replaced", lambda: (model.head.to("meta"), optimizer.step())),
    ]:
        with pytest.raises(SnugfitError, match=message):
            action()


def test_the_state_dict_is_plain_and_keeps_ties():
    model, _ = offloaded(net("tied"))
    state = model.state_dict()
    assert {type(each) for each in state.values()} == {torch.Tensor}
    assert state["head.weight"] is state["embed.weight"]
    assert_close(state, net("tied").state_dict(), rtol=0, atol=0)


def test_the_memory_goes_with_the_model():
    model, optimizer = offloaded(net())
    take_steps(model, optimizer)
    engine = weakref.ref(engine_of(model))
    del model, optimizer
    for _ in range(3):  # Autograd's nodes let go of the weights only as they are collected.
        gc.collect()
    assert engine() is None


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_data_can_be_swapped_for_an_average_and_back(dtype):
    (model, _), shadow = offloaded(net(), dtype=dtype, device_budget="1.4MB"), net(seed=1).to(dtype)
    backup = [each.data for each in model.parameters()]
    for weight, other in zip(model.parameters(), shadow.parameters(), strict=True):
        weight.data = other.data
    assert_close(model(tokens()), shadow(tokens()), atol=0.02, rtol=0)
    assert torch.equal(backup[0], net().embed.weight.to(dtype))
    with pytest.raises(SnugfitError, match="former value"):
        backup[0].zero_()
    for weight, old in zip(model.parameters(), backup, strict=True):
        weight.data = old
        weight.data *= 1
    assert_close(model.state_dict(), net().state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_a_stored_gradient_cannot_do_raises():
    model, _ = offloaded(net())
    model(tokens()).backward()
    kept = model.head.weight.grad
    model.head.weight.grad = torch.zeros(kept.shape)
    with pytest.raises(SnugfitError, match="replaced"):
        kept.norm()
    with pytest.raises(SnugfitError, match="create_graph"):
        model(tokens()).backward(create_graph=True)


def test_a_functional_call_uses_the_weights_that_it_is_given():
    model, other = offloaded(net())[0], net(seed=1)
    with torch.no_grad():
        assert_close(torch.func.functional_call(model, other.state_dict(), tokens()), other(tokens()))
