"""A replayed graph gives eager's gradients, whatever the model does to them."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import snugfit
from snugfit_fx_tracing import symbolic_trace


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class Swap(Function):
    @staticmethod
    def forward(x):
        return x.sin(), x.cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, first, second):
        return (second - 2 * first) * ctx.saved_tensors[0]


reverse = Reverse.apply


def hooked(x):
    x.register_hook(lambda grad: grad * 3)
    return x


def partly_frozen(x):
    with torch.no_grad():
        scale = x.exp()
        with torch.enable_grad():
            square = x * x
    return x * scale + square + x.detach().sin()


MIDDLES = {
    "reversal": lambda x: Reverse.apply(x, 0.5),
    "pre-bound apply": lambda x: reverse(reverse(x, 2.0).tanh(), 0.25),
    "setup_context": lambda x: torch.mul(*Swap.apply(x)),
    "tensor hook": hooked,
    "grad mode": partly_frozen,
    "in place": lambda x: x.clone().mul_(2).relu_(),
    "checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
}


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(5, 7), middle, nn.Linear(7, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def gradients(function, model, x):
    model.zero_grad()
    x = x.detach().requires_grad_()
    (y := function(x)).square().sum().backward()
    return y, x.grad, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("middle", MIDDLES)
def test_gradients_match(middle, device):
    model, x = Model(MIDDLES[middle]).to(device), torch.randn(11, 5, device=device, requires_grad=True)
    traced = symbolic_trace(model, {"x": x})
    for _ in range(2):
        assert_close(gradients(traced, model, x), gradients(model, model, x), atol=0, rtol=0)
    assert torch.is_grad_enabled()


def test_module_backward_hooks_run_once_a_pass():
    model, x, calls = Model(nn.Tanh()), torch.randn(11, 5, requires_grad=True), []

    def double(module, grad_input, grad_output):
        calls.append(module)
        return (grad_input[0] * 2,)

    model.middle.register_full_backward_hook(double)
    model.last.register_full_backward_pre_hook(lambda module, grad_output: (grad_output[0] + 1,))
    got = gradients(symbolic_trace(model, {"x": x}), model, x)
    assert calls == [model.middle]
    assert_close(got, gradients(model, model, x), atol=0, rtol=0)


def test_each_node_keeps_its_grad_mode():
    traced = symbolic_trace(partly_frozen, {"x": torch.randn(3, requires_grad=True)})
    modes = [node.meta["grad_enabled"] for node in traced.graph.nodes if hasattr(node.target, "_schema")]
    assert modes[:3] == [False, True, True]


def test_a_graph_traced_without_gradients_refuses_to_give_them():
    model, x = Model(MIDDLES["reversal"]), torch.randn(11, 5)
    with torch.no_grad():
        traced = symbolic_trace(model, {"x": x})
    with pytest.raises(snugfit.SnugfitError, match="gradients off"):
        traced(x)
