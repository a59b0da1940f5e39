"""`transformer_mlp_pass`: its results on real ranks, and what it leaves dense on a fake group."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit_autoparallel._mlp.transform import transformer_mlp_pass
from snugfit_fx_tracing import LazyInitContext, symbolic_trace


class Net(nn.Module):
    def __init__(self, run=None, width=16, p=0.0, bias=True, **others):
        super().__init__()
        self.up, self.down = nn.Linear(16, width, bias), nn.Linear(width, 16, bias)
        self.drop, self.act, self.run = nn.Dropout(p), nn.ReLU(), run
        for name, each in others.items():
            setattr(self, name, each)

    def forward(self, x):
        return self.run(self, x) if self.run else self.down(self.act(self.drop(self.up(x))))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def gated(m, x):
    return x + m.down(functional.silu(m.gate(x)) * m.up(x))


def tanh_gelu(m, x):
    h = m.up(input=x)
    return m.down(input=0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h.pow(3))))).relu_()


def chain(length):
    return nn.Sequential(*(each for _ in range(length) for each in (nn.Linear(16, 16), nn.GELU())))


def changed(change):
    model = Net()
    change(model)
    return model


def lazily(build):
    torch.manual_seed(0)
    with LazyInitContext() as context:
        return context, build()


def dense(build):
    context, model = lazily(build)
    return context.lazy_init_parameters(model)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_layers(model):
    return [name for name, each in model.named_modules() if isinstance(getattr(each, "weight", 0), DTensor)]


def step(model, x):
    """The output, the gradients of a loss with a gradient penalty, and the generator's next number."""
    torch.manual_seed(1)
    model.zero_grad()
    output = model(x := x.clone().requires_grad_())
    (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
    (output.sin().sum() + slope.square().sum()).backward()
    gradients = {name: whole(each.grad) for name, each in model.named_parameters() if each.requires_grad}
    return output, x.grad, gradients, torch.rand(())


def lazy_mlp():
    world = dist.get_world_size()
    context, model = lazily(Net)
    graph = symbolic_trace(model)
    assert transformer_mlp_pass(graph, init_device_mesh("cpu", (world,))) is graph
    assert all(each.is_meta for each in model.parameters())
    context.lazy_init_parameters(model)
    local = [each.to_local() for each in model.parameters()]
    assert [each.shape for each in local] == [(16 // world, 16), (16 // world,), (16, 16 // world), (16,)]
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in local)
    reference, x = dense(Net), torch.randn(5, 16)
    assert all(map(torch.equal, map(whole, model.parameters()), reference.parameters()))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = graph(x)
    assert [each.name for each in profile.events() if "c10d" in each.name] == ["c10d::allreduce_"]
    assert type(output) is torch.Tensor and torch.equal(output, model(x))
    torch.testing.assert_close(step(graph, x), step(reference, x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(graph(x), reference(x), atol=0.01, rtol=0.02)


PAIR = ["up", "down"]
SHARDED = {
    "uneven": (lambda: Net(width=7), PAIR),
    "no bias": (lambda: Net(bias=False), PAIR),
    "frozen": (lambda: changed(lambda m: m.up.requires_grad_(False)), PAIR),
    "gated": (lambda: Net(gated, 7, gate=nn.Linear(16, 7)), [*PAIR, "gate"]),
    "written out": (lambda: Net(tanh_gelu), PAIR),
    "dropout": (lambda: Net(width=7, p=0.4), PAIR),
    "dropout in place": (lambda: Net(drop=nn.Dropout(0.4, inplace=True)), PAIR),
    "idle dropouts": (lambda: Net(lambda m, x: m.drop(m.down(functional.dropout(m.drop(m.up(x)), 0)))), PAIR),
    "five in a row": (lambda: chain(5), ["0", "2", "4", "6"]),
}


def variants():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for name, (build, layers) in SHARDED.items():
        reference, x = dense(build).double(), torch.randn(3, 5, 16).double()
        context, lazy = lazily(lambda build=build: build().double())
        for model in (lazy, copy.deepcopy(reference)):
            graph = context.lazy_init_parameters(transformer_mlp_pass(symbolic_trace(model), mesh))
            assert sharded_layers(model) == layers, name
            expected = step(reference, x)
            for each in (graph, model, symbolic_trace(model)):
                torch.testing.assert_close(step(each, x), expected, msg=lambda text, n=name: f"{n}: {text}")
            torch.testing.assert_close(graph.eval()(x), copy.deepcopy(reference).eval()(x))


def on_a_rank():
    lazy_mlp()
    variants()


@pytest.mark.parametrize("world", [1, 2])
def test_sharded_mlps_match_dense_ones(world):
    on_ranks(world, on_a_rank)


@pytest.fixture
def mesh():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    yield init_device_mesh("cpu", (3,))
    dist.destroy_process_group()


DENSE = {
    "returned": lambda: Net(lambda m, x: (m.down(h := m.up(x).relu()), h)),
    "size read": lambda: Net(lambda m, x: m.down(h := m.up(x)) / h.size(-1)),
    "residual": lambda: Net(lambda m, x: m.down(m.up(x) + x)),
    "scale": lambda: Net(lambda m, x: m.down(m.up(x) * m.scale), scale=nn.Parameter(torch.ones(16))),
    "softmax": lambda: Net(lambda m, x: m.down(m.up(x).softmax(-1))),
    "PReLU": lambda: Net(act=nn.PReLU(16)),
    "PReLU of one": lambda: Net(act=nn.PReLU()),
    "RReLU": lambda: Net(act=nn.RReLU()),
    "LayerNorm": lambda: Net(act=nn.LayerNorm(16)),
    "broadcast gate": lambda: Net(gated, gate=nn.Linear(16, 1)),
    "gate of the hidden": lambda: Net(
        lambda m, x: m.down((h := m.up(x)) * m.gate(h)), gate=nn.Linear(16, 16)
    ),
    "called twice": lambda: Net(lambda m, x: m.down(m.up(x)) + m.up(x)),
    "weight read": lambda: Net(lambda m, x: m.down(m.up(x)) @ m.up.weight),
    "inside a leaf": lambda: Net(
        lambda m, x: m.down(m.layer.linear1(m.layer(x))), layer=nn.TransformerEncoderLayer(16, 2, 16)
    ),
    "tied": lambda: changed(lambda m: setattr(m.down, "weight", m.up.weight)),
    "tied by a view": lambda: changed(lambda m: setattr(m.down, "weight", nn.Parameter(m.up.weight.T))),
    "hooked": lambda: changed(lambda m: m.up.register_forward_hook(lambda *_: None)),
    "hooked activation": lambda: changed(lambda m: m.act.register_forward_pre_hook(lambda *_: None)),
    "hooked weight": lambda: changed(lambda m: m.down.weight.register_hook(lambda _: None)),
    "patched": lambda: changed(lambda m: setattr(m.up, "forward", torch.relu)),
    "parametrised": lambda: changed(lambda m: nn.utils.parametrizations.weight_norm(m.up)),
    "subclass": lambda: Net(up=Doubled(16, 16)),
    "shared dropout": lambda: Net(lambda m, x: m.drop(m.down(m.drop(m.up(x)))), p=0.1),
    "functional dropout": lambda: Net(lambda m, x: m.down(functional.dropout(m.up(x), 0.1, False))),
    "an empty shard": lambda: Net(width=4),
}


@pytest.mark.parametrize("build", DENSE.values(), ids=DENSE)
def test_a_doubtful_pair_is_left_dense(build, mesh):
    model = nn.Sequential(Net(), build())
    transformer_mlp_pass(transformer_mlp_pass(symbolic_trace(model), mesh), mesh)
    assert sharded_layers(model) == ["0.up", "0.down"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_may_come_before_or_after(order, mesh, tmp_path):
    from safetensors.torch import save_file

    save_file(state := Net().state_dict(), path := tmp_path / "model.safetensors")
    context, model = lazily(Net)
    steps = [lambda: context.load_safetensors(model, path), lambda: transformer_mlp_pass(graph, mesh)]
    graph = symbolic_trace(model)
    for each in steps[::order]:
        each()
    context.lazy_init_parameters(model)
    assert torch.equal(model.down.weight.to_local(), state["down.weight"][:, 6:12])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: nn.init.zeros_(m.up.weight),
        lambda m: m.up.weight.data.zero_(),
        lambda m: m.up.half().float(),
    ],
)
def test_an_unrecorded_change_is_refused(change, order, mesh):
    context, model = lazily(Net)
    for each in [change, lambda m: transformer_mlp_pass(symbolic_trace(m), mesh)][::order]:
        each(model)
    with pytest.raises(SnugfitError, match=r"^up\.weight "):
        context.lazy_init_parameters(model)


def test_a_view_of_another_ranks_part_is_refused(mesh):
    context, layer = lazily(lambda: nn.Linear(4, 6))
    layer.weight = nn.Parameter(DTensor.from_local(layer.weight.detach()[:2], mesh, [Shard(0)]))
    with pytest.raises(SnugfitError, match=r"^weight is a DTensor whose values are unknown"):
        context.lazy_init_parameters(layer)


def test_bad_arguments(mesh):
    with pytest.raises(ValueError, match=r"must be 1-D, but has shape \(3, 1\)"):
        transformer_mlp_pass(symbolic_trace(Net()), init_device_mesh("cpu", (3, 1)))
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        transformer_mlp_pass(symbolic_trace(Net()), None)
    with pytest.raises(TypeError, match=r"Pass symbolic_trace\(model\)"):
        transformer_mlp_pass(Net(), mesh)
    with pytest.warns(UserWarning, match="no meta_args"):
        transformer_mlp_pass(symbolic_trace(Net(), {"x": torch.ones(2, 16)}), mesh)
