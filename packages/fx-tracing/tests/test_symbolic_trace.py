import inspect
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import snugfit
from snugfit_fx_tracing import symbolic_trace
from snugfit_fx_tracing._record import recorder as _recorder

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8))

    def forward(self, x):
        y = self.layers(x)
        return y.sin() if x.shape[0] > 10 else y.cos()


def targets(module):
    return [node.target for node in module.graph.nodes]


def as_fake(x):
    return FakeTensorMode().from_tensor(x)


@pytest.mark.parametrize(
    "example", [torch.clone, lambda x: x.to("meta"), as_fake], ids=["real", "meta", "fake"]
)
def test_any_kind_of_example_traces_with_no_activations(example, device):
    model, x = Block().to(device), torch.randn(4001, 8, device=device)
    given = example(x)
    with snugfit.watch("16KiB", device=device):
        traced = symbolic_trace(model, meta_args={"x": given})
    assert isinstance(traced, torch.fx.GraphModule)
    assert torch.equal(traced(x), model(x))


@pytest.mark.parametrize(("rows", "taken"), [(11, aten.sin.default), (10, aten.cos.default)])
def test_control_flow_follows_the_shapes(rows, taken):
    traced = symbolic_trace(Block(), meta_args={"x": torch.empty(rows, 8, device="meta")})
    assert {aten.sin.default, aten.cos.default} & set(targets(traced)) == {taken}
    with pytest.raises(snugfit.SnugfitError, match="other arguments"):
        traced(torch.randn(21 - rows, 8))


def test_a_branch_on_values_is_checked():
    traced = symbolic_trace(
        lambda x, mask: x if mask.all() else x * mask, {"x": torch.ones(3), "mask": torch.ones(3)}
    )
    assert traced(torch.full((3,), 2.0), torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(snugfit.SnugfitError, match="branches on a tensor's value"):
        traced(torch.ones(3), torch.zeros(3))


Pair = namedtuple("Pair", "low high")


@dataclass
class Result:
    pair: Pair
    extras: dict


def test_keyword_and_nested_arguments_and_structured_results():
    def model(batch, *, scale, mode="add"):
        a, (b, c) = batch["a"], batch["rest"]
        return Result(Pair(a.min(), (a + b * c * scale).topk(2)), {"mode": mode, "same": [a, None]})

    def arguments():
        return {
            "batch": {"a": torch.randn(5), "rest": [torch.randn(5), torch.randn(1)]},
            "scale": 3,
            "mode": "m",
        }

    traced, given = symbolic_trace(model, arguments()), arguments()
    got, expected = traced(**given), model(**given)
    assert (type(got), type(got.pair), got.extras["mode"]) == (Result, Pair, "m")
    assert_close((got.pair, got.pair.high.indices), (expected.pair, expected.pair.high.indices))
    assert got.extras["same"][0] is given["batch"]["a"]
    with pytest.raises(snugfit.SnugfitError, match="signature"):
        symbolic_trace(model, {"batch": None})


def test_each_node_knows_its_module_and_line():
    traced = symbolic_trace(Block(), {"x": torch.randn(11, 8)})
    nodes = [node for node in traced.graph.nodes if hasattr(node.target, "_schema")]
    first = inspect.getsourcelines(Block.forward)[1]
    assert [node.meta["module"] for node in nodes] == ["layers.0", "layers.1", "layers.2", ""]
    assert [node.meta["source"] for node in nodes] == [f"{__file__}:{first + at}" for at in (1, 1, 1, 2)]


def test_weights_are_shared_under_their_own_names():
    model, x = Block(), torch.randn(11, 8)
    traced = symbolic_trace(model, {"x": x})
    model.layers[0].weight.mul_(2)
    assert traced.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(traced(x), model(x))


def test_large_operators_arrive_whole():
    def model(x):
        x = torch.einsum("bhij,bhkj->bhik", F.linear(x, x[0, 0]), x @ x.mT)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    whole = {aten.linear.default, aten.einsum.default, aten.scaled_dot_product_attention.default}
    assert whole <= set(targets(symbolic_trace(model, {"x": torch.randn(2, 3, 5, 4)})))


def test_an_encoder_layer_is_not_one_opaque_operator():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 7, 8)
    traced = symbolic_trace(model, {"src": x})
    assert aten.linear.default in targets(traced)
    assert_close(traced(x), model(x))


def test_an_outer_autocast_is_kept(device):
    model, x = Block().to(device), torch.randn(11, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        traced, expected = symbolic_trace(model, {"x": x}), model(x)
    assert_close(traced(x), expected, atol=0, rtol=0)


def test_writes_through_views_and_changes_of_shape_in_place():
    def model(x):
        y = x * 2
        before = y.sum()
        y.t()[1:3].zero_()
        y[0, 0] += 5
        y.unsqueeze_(0).transpose_(0, 2)
        x.view(-1)[::2] = 7
        return before, y, y.sum()

    x = torch.randn(3, 5)
    traced, mine, theirs = symbolic_trace(model, {"x": x}), x.clone(), x.clone()
    assert_close((traced(mine), mine), (model(theirs), theirs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_warm_scripted_function_is_traced_through(device):
    @torch.jit.script
    def gate(x):
        return x * torch.sigmoid(1.7 * x) + 1

    x = torch.randn(97, device=device)
    expected = [gate(x) for _ in range(4)][-1]
    traced = symbolic_trace(lambda x: gate(x + 0), {"x": x})
    assert aten.sigmoid.default in targets(traced)
    assert_close(traced(x), expected)


def test_a_gap_is_named_with_its_line():
    with pytest.raises(snugfit.SnugfitError, match=r"nonzero.*test_symbolic_trace\.py:\d+"):
        symbolic_trace(lambda x: x.nonzero(), {"x": torch.randn(3)})


def test_an_endless_graph_is_refused_at_the_stated_size(monkeypatch):
    monkeypatch.setattr(_recorder, "MOST_NODES", 500)

    def model(x):
        while True:
            x = x + 1

    with pytest.raises(snugfit.SnugfitError, match="more than 500 operators"):
        snugfit.fit(model, "1MiB")(torch.randn(3))


def test_a_conjugate_is_resolved():
    def parts(z):
        return torch.view_as_real(z.conj()[1:].resolve_conj())

    z = torch.randn(5, dtype=torch.complex64)
    assert torch.equal(symbolic_trace(parts, {"z": z})(z), parts(z))
