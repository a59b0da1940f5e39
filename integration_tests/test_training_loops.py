"""Training loops that do more than call `backward` once give what they give with the plain model."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import snugfit
from training_checks import assert_same_gradients

WIDTH = 12


class Net(nn.Module):
    def __init__(self, how, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)
        self.register_buffer("factor", torch.ones(WIDTH))
        self.how = how
        self.to(device, torch.float64)

    def rest(self, x):
        return self.down(F.gelu(self.up(x))).sin().mean()

    def forward(self, x):
        return self.how(self, x)


def batch(device="cpu"):
    return torch.randn(503, WIDTH, dtype=torch.float64, device=device)


def check_loop(how, loop, unverified=None, budget="min"):
    """`loop` is given what to call and the model, and may return more to compare."""
    model, twin, found = Net(how), Net(how), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for run, owner in ((snugfit.fit(model, budget, fuse=True), model), (twin, twin)):
            torch.manual_seed(1)
            random.seed(1)
            found.append(loop(run, owner))
    messages = [str(each.message) for each in caught if "unverified" in str(each.message)]
    assert any(unverified in each for each in messages) if unverified else not messages
    assert_close(*found)
    assert_close(model.state_dict(), twin.state_dict())
    if any(each.grad is not None for each in twin.parameters()):
        assert_same_gradients(*({name: w.grad for name, w in m.named_parameters()} for m in (model, twin)))


def give_gradients(model):
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)


def accumulate(run, model):
    """With gradients from the start, the second step would replay the first one's trace."""
    give_gradients(model)
    for _ in range(2):
        run(batch()).backward()
    return copy.copy(getattr(model, "seen", None))


class Mapped(Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.backward(grad), None, None


class Sine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def hook_of_the_batch(net, x):
    (hidden := net.first(x)).register_hook(lambda grad: grad * x)
    return net.rest(hidden)


def hook_into_a_new_list(net, x):
    net.seen = []
    (hidden := net.first(x)).register_hook(net.seen.append)
    return net.rest(hidden)


def backward_of_the_batch(net, x):
    return net.rest(Mapped.apply(net.first(x), torch.clone, lambda grad: grad * x))


def function_of_an_attribute(net, x):
    net.factor = x[0].cos()
    return net.rest(Mapped.apply(net.first(x), lambda y: y * net.factor, torch.clone))


def function_of_a_changing_buffer(net, x):
    net.factor += 1
    return net.rest(Mapped.apply(net.first(x), lambda y: y * net.factor, torch.clone))


def function_that_stores(net, x):
    def forward(y):
        net.seen = y.abs().max()
        return y / net.seen

    return net.rest(Mapped.apply(net.first(x), forward, torch.clone))


def function_that_draws_in_python(net, x):
    return net.rest(Mapped.apply(net.first(x), lambda y: y * random.random(), torch.clone))


@pytest.mark.parametrize(
    "how",
    [
        hook_of_the_batch,
        hook_into_a_new_list,
        backward_of_the_batch,
        function_of_an_attribute,
        function_of_a_changing_buffer,
        function_that_stores,
        function_that_draws_in_python,
    ],
)
def test_code_that_a_plan_runs_never_sees_an_earlier_calls_data(how):
    check_loop(how, accumulate, unverified="hook" if "hook" in how.__name__ else "Mapped")


@pytest.mark.parametrize("budget", ["min", "1GiB"])
def test_a_function_with_a_raw_kernel_inside_the_models_checkpoint(budget):
    def kernel(y):
        return torch.from_numpy(y.numpy() ** 2)

    def how(net, x):
        def block(y):
            return Sine.apply(Mapped.apply(y.exp(), kernel, torch.neg)).tanh()

        return net.rest(checkpoint(block, net.first(x).tanh(), use_reentrant=False))

    check_loop(how, accumulate, "Mapped needs its tensors' values", budget)


def test_a_function_that_declines_zeros_is_given_none():
    class Pair(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first if second is None else 5 * first

    check_loop(lambda net, x: net.rest(Pair.apply(net.first(x))[0]), accumulate)


def test_what_made_a_detached_input_keeps_its_graph():
    def loop(run, model):
        fake = model.first(batch()).tanh()
        run(fake).backward()
        fake.sum().backward()

    check_loop(lambda net, x: net.rest(x.detach()), loop)


def test_one_head_can_be_stepped_before_the_others_backward():
    def loop(run, model):
        actor, critic = run(batch())
        actor.backward(retain_graph=True)
        torch.optim.SGD(model.first.parameters(), 0.1).step()
        critic.backward()

    check_loop(lambda net, x: (net.first(x).cos().mean(), net.rest(x)), loop)


def stack():
    """Its smallest plan hands over one layer's gradients at a time."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(6))).double()
    give_gradients(model)
    return model, torch.randn(64, 128, dtype=torch.float64)


def test_an_optimizer_can_step_inside_backward():
    """A fused step does not even raise the weight's version, and the plan runs the detached use again."""

    def stepped(wrap):
        model, x = stack()
        optimizers = {weight: torch.optim.SGD([weight], 0.5, fused=True) for weight in model.parameters()}
        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())

        def forward(x):
            gate = (x[:, :, None] * model[-1][0].weight.detach()).sin()
            return model[1:]((model[0](x)[:, :, None] * gate).sum(1))

        wrap(forward)(x).sum().backward()
        return model.state_dict()

    assert_close(stepped(lambda function: snugfit.fit(function, "min")), stepped(lambda function: function))


def test_a_hook_that_changes_another_weight_too_soon_is_named():
    def change(_):
        model[1][0].weight.detach().add_(1)

    model, x = stack()
    model[-1][0].weight.register_post_accumulate_grad_hook(change)
    with pytest.raises(RuntimeError, match=r"1\.0\.weight.*inplace"):
        snugfit.fit(model, "min")(x).sum().backward()


def test_a_custom_function_in_a_fitted_call_inside_a_checkpoint():
    def loop(run, model):
        checkpoint(lambda x: run(x).exp(), batch(), use_reentrant=False).backward()

    check_loop(lambda net, x: net.rest(Sine.apply(net.first(x))), loop)


def test_attention_draws_again_as_it_did_inside_sdpa_kernel(device):
    def how(net, x):
        heads = net.up(x).view(1, -1, 3, 32).transpose(1, 2).float()
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).square().mean()

    model = Net(how, device)
    with sdpa_kernel(SDPBackend.MATH):
        loss = snugfit.fit(model, "8GiB", fuse=True)(batch(device))
    first, second = (torch.autograd.grad(loss, model.up.weight, retain_graph=True) for _ in range(2))
    assert_close(first, second, rtol=1e-4, atol=1e-6)
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("gradients", [True, False])
def test_forward_mode_runs_the_model_as_it_is(gradients):
    model, x = Net(Net.rest), batch()
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level(), torch.set_grad_enabled(gradients):
        dual = forward_ad.make_dual(x, x)
        expected = forward_ad.unpack_dual(model(dual))
        with pytest.warns(UserWarning, match="no budget.*forward-mode"):
            found = forward_ad.unpack_dual(snugfit.fit(model, "min")(dual))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
