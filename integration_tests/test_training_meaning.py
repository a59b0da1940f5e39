"""What a model and its loop say to autograd means the same in a fitted step."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import snugfit
from training_checks import assert_same_gradients, check_step
from training_net import WIDTH, Net, batch, gradients, tight

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class StraightThrough(Function):
    @staticmethod
    def forward(x):
        return (x * 8).round() / 8, x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return grad.mul_(ctx.saved_tensors[0].abs() < 0.3)


class Clip(Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-5, 1e-5)


class Noisy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.noise = torch.rand_like(x)
        return x * ctx.noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.noise


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class Stop(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class OwnCheckpoint(Function):
    """As diffusion code bases write it: the weights are arguments, but the module uses its own."""

    @staticmethod
    def forward(ctx, module, x, *weights):
        ctx.module, ctx.x, ctx.weights = module, x, weights
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.module(x), [x, *ctx.weights], grad, allow_unused=True)


class Around(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.inner, self.how = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()), how

    def forward(self, x):
        return self.how(self.inner, x)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.a, self.b = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + 4 * self.b(self.a(F.dropout(x, 0.1)))


def hooked(x):
    before = x.sin()
    x.register_hook(lambda grad: grad * 3)
    x.register_hook(lambda grad: grad + 1e-6)
    return x + before


def partly_frozen(x):
    with torch.no_grad():
        scale = x.exp()
        with torch.enable_grad():
            square = x * x
    return x * scale + square + x.detach().sin()


def filled_in(x):
    whole = torch.zeros_like(x)
    whole[:, ::2] = x[:, 1::2].cos()
    return Reverse.apply(whole, 0.5)


def new_leaf(x):
    leaf = x.detach()[:, None]
    leaf.requires_grad = True
    return x * leaf[:, 0]


def unseen_write(x):
    y = x + 1
    with torch.no_grad():
        y.clamp_(0.9, 1.1)
    return y.square()


def own_checkpoint():
    return Around(lambda inner, x: OwnCheckpoint.apply(inner, x, *inner.parameters()))


def module_hooks():
    module = nn.Linear(WIDTH, WIDTH)
    module.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2 + outputs[0],))
    module.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] + 1e-6,))
    return module


MIDDLES = {
    "reversal": lambda: lambda x: Reverse.apply(x, 0.5),
    "straight-through": lambda: lambda x: torch.mul(*StraightThrough.apply(x)),
    "clipped gradient": lambda: Clip.apply,
    "random Function": lambda: Noisy.apply,
    "in-place Function": lambda: DoubleInPlace.apply,
    "Function that gives no gradient": lambda: Stop.apply,
    "Function of a filled-in tensor": lambda: filled_in,
    "tensor hooks": lambda: hooked,
    "module hooks": module_hooks,
    "detach and no_grad": lambda: partly_frozen,
    "a new leaf": lambda: new_leaf,
    "unseen write": lambda: unseen_write,
    "checkpoint": lambda: Around(lambda inner, x: checkpoint(inner, x, use_reentrant=False)),
    "reentrant checkpoint": lambda: Around(lambda inner, x: checkpoint(inner, x, use_reentrant=True)),
    "unused weights": lambda: Around(lambda inner, x: x),
    "LoRA": LoRA,
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_the_gradients_are_eagers(middle, device):
    check_step(Net(MIDDLES[middle], device), batch(device), share=0.55)


@pytest.mark.parametrize("middle", ["batch norm", "random Function", "tensor hooks"])
def test_at_the_minimum_too(middle, device):
    """Here everything is run again, some of it several times."""
    check_step(Net(MIDDLES[middle], device), batch(device), share="min")


def test_tied_and_frozen_weights(device):
    model = Net(device=device)
    model.blocks[3].up.weight = model.blocks[0].up.weight
    model.blocks[2].down = model.blocks[1].down
    model.first.requires_grad_(False)
    check_step(model, batch(device))


def test_a_backward_that_calls_autograd_is_traced():
    assert check_step(Net(own_checkpoint), batch(), share=0.55).verified


def test_a_backward_that_cannot_be_traced_is_right_but_unverified():
    class ByNumPy(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return torch.from_numpy(grad.numpy() * 2)

    with pytest.warns(UserWarning, match="unverified.*Function ByNumPy"):
        assert not check_step(Net(lambda: ByNumPy.apply), batch(), share=0.55).verified


def test_what_a_custom_backward_allocates_is_counted():
    class Hungry(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.repeat(12, 1, 1).mean(0)

    assert check_step(Net(lambda: Hungry.apply), batch(), share="min").verified


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_fits_by_its_own_checkpoints_runs_as_it_is(reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            x = self.first(x)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x.sin().mean()

    model, x = Checkpointed(), batch()
    peak = tight(model, x, 1)
    assert peak <= snugfit.estimate(model, (x,)).peak_bytes <= 1.1 * peak < tight(Net(), x, 0.6)
    assert "runs as it is" in repr(snugfit.fit(model, int(1.1 * peak)).plan(x))


def test_a_sparse_gradient_is_refused_by_name():
    model = nn.Sequential(nn.Embedding(50, WIDTH, sparse=True), Net()).double()
    with pytest.raises(snugfit.SnugfitError, match="sparse gradient"):
        snugfit.fit(model, "min")(torch.randint(50, (1009,)))


def test_a_hook_on_a_weight_runs_once_with_the_whole_gradient():
    model, x, seen = Net(own_checkpoint), batch(), []
    model.blocks[3].up.weight = model.blocks[0].up.weight
    fitted = snugfit.fit(model, tight(model, x, 0.6))
    model.blocks[0].up.weight.register_hook(seen.append)
    (fitted(x) * 0.3).backward()
    assert len(seen) == 1
    assert_close(seen[0], model.blocks[0].up.weight.grad)


def test_accumulated_gradients_need_no_room():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(12))).double()
    twin, batches = copy.deepcopy(model), torch.randn(3, 128, 256, dtype=torch.float64)
    weights = sum(each.nbytes for each in model.parameters())
    fitted = snugfit.fit(lambda x: model(x).square().mean(), weights // 2)
    with pytest.raises(snugfit.BudgetError, match="backward pass too"):
        fitted(batches[0])
    for each in (model, twin):
        each(batches[0]).sum().backward()
    for x in batches[1:]:
        (twin(x).square().mean() / 3).backward()
        with snugfit.watch(weights // 2):
            loss = fitted(x)
            loss /= 3
            loss.backward()
    assert_same_gradients(gradients(model), gradients(twin))


def test_the_inputs_gradient_reaches_what_made_it():
    model, x = Net(), batch().requires_grad_()
    fitted = snugfit.fit(model, tight(model, x, 0.5))
    assert_close(torch.autograd.grad(fitted(x.cos()), x), torch.autograd.grad(model(x.cos()), x))
    assert all(each is None for each in gradients(model).values())


def test_two_calls_before_one_backward():
    model, x, y = Net(MIDDLES["batch norm"]), batch(), batch()
    twin, fitted = copy.deepcopy(model), snugfit.fit(model, tight(model, x))
    for each in (fitted, twin):
        (each(x) * each(y)).backward()
    assert_same_gradients(gradients(model), gradients(twin))
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


class TwoHeads(Net):
    def forward(self, x):
        hidden = self.blocks[:3](self.first(x))
        last = self.blocks[3](hidden)
        return {"loss": last.sin().mean(), "hidden": hidden, "accuracy": (last > 0).double().mean()}


@pytest.mark.parametrize("used", [("loss",), ("hidden",), ("loss", "hidden")])
def test_any_output_can_be_trained_on(used):
    model, x = TwoHeads(lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))), batch()
    twin, budget = copy.deepcopy(model), int(0.6 * snugfit.estimate(model, (x,)).peak_bytes)
    fitted, draws = snugfit.fit(model, budget), []
    for _ in range(2):  # The second time, the plan expects what the first time showed.
        for run, owner in ((fitted, model), (twin, twin)):
            owner.zero_grad()
            torch.manual_seed(2)
            with snugfit.watch(budget if run is fitted else None):
                result = run(x)
                sum(result[name].sum() for name in used).backward()
            assert not result["accuracy"].requires_grad
            draws.append(torch.rand(()))
        assert_same_gradients(gradients(model), gradients(twin))
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))
    assert len(set(map(float, draws))) == 1


def test_a_retained_graph_can_be_used_again_and_a_freed_one_cannot():
    model, x = Net(MIDDLES["dropout"]), batch()
    twin, fitted = copy.deepcopy(model), snugfit.fit(model, tight(model, x))
    for each in (twin, fitted):
        torch.manual_seed(0)
        loss = each(x)
        loss.backward(retain_graph=True)
        (2 * loss).backward()
    assert_same_gradients(gradients(model), gradients(twin))
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_retain_grad_in_a_forward_hook():
    """As Grad-CAM uses it."""
    model, x, found = Net(), batch(), []

    def keep(module, inputs, output):
        output.retain_grad()
        module.kept = output

    budget = tight(model, x, 0.5)
    model.blocks[1].register_forward_hook(keep)
    for run in (snugfit.fit(model, budget), model):
        (run(x) * 3).backward()
        found.append(model.blocks[1].kept.grad)
    assert_close(*found)


@pytest.mark.parametrize("observe", [lambda t: t.register_hook(print), torch.Tensor.retain_grad])
def test_a_hook_that_would_miss_a_gradient_is_refused(observe):
    model, x = TwoHeads(), batch()
    result = snugfit.fit(model, snugfit.estimate(model, (x,)).peak_bytes // 2)(x)
    observe(result["hidden"])
    with pytest.raises(snugfit.SnugfitError, match="register_hook or retain_grad"):
        result["loss"].backward()


def test_a_gradient_that_would_miss_a_share_is_refused():
    model, x = TwoHeads(), batch()
    result = snugfit.fit(model, snugfit.estimate(model, (x,)).peak_bytes // 2)(x)
    with pytest.raises(snugfit.SnugfitError, match="would miss their share"):
        torch.autograd.grad(result["loss"] + result["hidden"].sum(), result["hidden"])


def test_a_weight_that_changes_between_the_passes_is_named():
    model, x = Net(), batch()
    loss = snugfit.fit(model.blocks, tight(model, x))(x).sum()
    with torch.no_grad():
        model.blocks[1].up.weight.add_(1)
    with pytest.raises(RuntimeError, match=r"1\.up\.weight.*inplace"):
        loss.backward()


def test_an_output_can_be_changed_before_backward():
    model, x = Net().blocks, batch()
    twin = copy.deepcopy(model)
    snugfit.fit(lambda x: model(x).tanh(), tight(Net(), x, 0.6))(x).mul_(2).sum().backward()
    (twin(x).tanh() * 2).sum().backward()
    assert_same_gradients(gradients(model), gradients(twin))


@pytest.mark.parametrize("ends", ["backward", "dropped"])
def test_a_step_lets_go_of_its_tensors_with_no_collection(ends):
    model, x = Net(), batch()
    fitted = snugfit.fit(model, tight(model, x))
    fitted.plan(x)
    gc.collect()
    gc.disable()
    try:
        loss, memory = fitted(x), weakref.ref(x.untyped_storage())
        del x
        assert memory() is not None
        loss = loss.backward() or loss if ends == "backward" else None
        assert memory() is None
    finally:
        gc.enable()
