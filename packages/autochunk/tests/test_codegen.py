"""The generated code is real Python, for people to read."""

import ast
import traceback

import pytest
import torch
from torch import fx, nn

import snugfit
from snugfit_autochunk import AutoChunkCodeGen

aten = torch.ops.aten


@pytest.fixture
def model():
    layers = {
        "table": nn.Embedding(10, 8),
        "widen": nn.Linear(8, 256),
        "act": nn.GELU(),
        "narrow": nn.Linear(256, 2),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.requires_grad_(False)


def test_loops_are_for_statements_with_the_modules_names(model):
    code = snugfit.fit(model, 15_000).plan(torch.zeros(503, dtype=torch.long)).code
    (loop,) = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.For))
    assert ast.unparse(loop.iter).startswith("range(0, 503, ")
    assert "widen_linear = " in ast.unparse(loop) and "narrow_linear = " in ast.unparse(loop)


def test_a_traceback_shows_the_generated_line(model):
    tokens = torch.zeros(503, dtype=torch.long)
    tokens[-1] = 10
    fitted = snugfit.fit(model, 15_000)
    with pytest.raises(IndexError) as caught:
        fitted(tokens)
    lines = [
        frame.line for frame in traceback.extract_tb(caught.tb) if "aten.embedding" in (frame.line or "")
    ]
    assert lines and lines[-1] in fitted.plan(tokens).code


def _module(graph):
    graph.set_codegen(AutoChunkCodeGen())
    return fx.GraphModule(nn.Module(), graph)


def test_a_reshape_that_copies_is_made_before_a_later_write():
    graph = fx.Graph()
    x = graph.placeholder("x")
    flat = graph.call_function(aten.reshape.default, (x, [6]))
    graph.call_function(aten.zero_.default, (x,))
    graph.output(graph.call_function(aten.neg.default, (flat,)))
    x = torch.randn(2, 3).T
    expected = -x.reshape(6)
    assert torch.equal(_module(graph)(x), expected)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "name",
    ["atom_attention_encoder_" * 8, "results", "training_step", "states", "lambda", "größe", "a-b", "0"],
)
def test_any_name_of_a_weight_will_do(name, trains):
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_parameter(name, nn.Parameter(torch.randn(7)))

        def forward(self, results):
            return (results * getattr(self, name)).sin()

    model, x = Named(), torch.randn(5, 7)
    with torch.set_grad_enabled(trains):
        torch.testing.assert_close(snugfit.fit(model, "1GiB", fuse=True)(x), model(x))
