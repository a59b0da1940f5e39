"""A tensor subclass is fitted through, and results have the type and metadata that the plain model gives."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import init_device_mesh, parallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import snugfit
from fitted_checks import check, measured

pytestmark = pytest.mark.filterwarnings("error::snugfit._errors.SnugfitWarning")
aten = torch.ops.aten


class Scan(torch.Tensor):
    """Carries metadata, and reads it."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        source = next((each for each in args if isinstance(each, cls) and vars(each)), None)
        if isinstance(result, cls) and source is not None and result is not source:
            result.title, result.spacing = source.title, source.spacing.clone()
            result.steps = source.steps + (func is F.gelu)
        return result


def scan(count=4001, title="head"):
    tensor = torch.randn(count, 4, dtype=torch.float64).as_subclass(Scan)
    tensor.title, tensor.spacing, tensor.steps = title, torch.rand(4, dtype=torch.float64), 0
    return tensor


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, scale):
        dtype = inner.dtype if scale is None else scale.dtype
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=dtype, device=inner.device)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner", *["scale"] * (self.scale is not None)], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, context, shape, stride):
        return cls(tensors["inner"], tensors.get("scale"))


class Quantised(Wrapper):
    """Its product also rounds the other operand, whose gradient would be zero if that were differentiated."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.t.default, aten.detach.default):
            return cls(func(args[0].inner), args[0].scale)
        if func is aten.mm.default:
            return (args[0] * 2**30).round() / 2**30 @ (args[1].inner * args[1].scale)
        return func(*tree_map_only(cls, lambda each: each.inner * each.scale, args), **(kwargs or {}))


class Index(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))
        return cls(result, None) if func in (aten.select.int, aten.flip.default) else result


def mlp():
    return nn.Sequential(nn.Linear(4, 384), nn.GELU(), nn.Linear(384, 4)).double()


def quantised(rows, columns):
    return Quantised(torch.randint(-9, 9, (rows, columns), dtype=torch.int8), torch.tensor(0.03).double())


@pytest.mark.parametrize("trains", [False, True])
def test_metadata_goes_with_the_results(trains):
    net = mlp()

    def model(x):
        y = net(x) * x.spacing
        return y * (2 if y.title == "head" else 3), y.as_subclass(torch.Tensor).mean()

    fitted = check(model, [scan()], net.parameters() if trains else ())
    for x in (scan(), scan(), scan(title="knee"), scan(3000), scan(2777)):
        with torch.set_grad_enabled(trains):
            found, expected = fitted(x), model(x)
        assert_close(found, expected)
        assert (type(found[0]), type(found[1])) == (Scan, torch.Tensor)
        assert (found[0].title, found[0].steps, x.steps) == (x.title, 1, 0)
        assert_close(found[0].spacing, x.spacing)


def test_a_subclass_shares_a_plan_between_sizes(asked):
    fitted = torch.no_grad()(snugfit.fit(mlp(), "2MiB"))
    for count in (2001, 1900, 1777, 2024):
        assert type(fitted(scan(count))) is Scan
    assert (len(asked.fits), asked.captures) == (2, 2)


@pytest.mark.parametrize("trains", [False, True])
def test_a_quantised_weight_gives_autograds_own_gradient(trains):
    first, up, down = nn.Linear(4, 4).double(), quantised(384, 4), quantised(4, 384)

    def model(x):
        return F.linear(F.linear(first(x), up).tanh(), down)

    x, leaves = torch.randn(4001, 4).double(), [first.weight] * trains
    fitted = check(model, [x], leaves, tolerance=1e-6)
    up.inner.neg_()
    down.scale = down.scale * 3
    assert_close(measured(fitted, [x], leaves)[0], measured(model, [x], leaves)[0], rtol=1e-6, atol=1e-6)


def test_unpacked_weights_are_made_again_rather_than_kept():
    first, weights = nn.Linear(256, 256).double(), [quantised(256, 256) for _ in range(24)]

    def model(x):
        x = first(x)
        for weight in weights:
            x = x + F.linear(x, weight * 0.1).tanh()
        return x

    check(model, [torch.randn(8, 256).double()], [first.bias], tolerance=1e-6)


@pytest.mark.parametrize("trains", [False, True])
def test_a_wrapper_of_indices_comes_in_and_goes_out(trains, asked):
    net, x = mlp(), torch.randn(53, 4).double()

    def model(x, edges):
        messages = net(x.index_select(0, edges[0]))
        return torch.zeros_like(x).index_add_(0, edges[1], messages), edges.flip(0), edges

    fitted, leaves = snugfit.fit(model, "3MiB"), [net[0].weight] * trains
    for count in (4001, 4001, 3900, 3777, 4024):
        edges = Index(torch.randint(53, (2, count)), None)
        ((result, flipped, same), gradients), peak = measured(fitted, [x, edges], leaves)
        expected = measured(model, [x, edges], leaves)[0]
        assert_close((result, flipped.inner, gradients), (expected[0][0], edges.inner.flip(0), expected[1]))
        assert type(flipped) is Index and flipped.shape == edges.shape and same is edges
        assert peak <= 3 << 20
    assert len(asked.fits) == 2


def test_a_nested_tensor_is_right_and_named():
    net = mlp()
    x = torch.nested.nested_tensor([torch.randn(count, 4).double() for count in (5, 9)], layout=torch.jagged)
    with torch.no_grad(), pytest.warns(UserWarning, match="NestedTensor, a tensor subclass"):
        assert_close(snugfit.fit(net, "min")(x).values(), net(x).values())


def test_a_model_that_torch_has_sharded_trains_in_parts():
    """A DTensor has slots, and comes out of a custom Function."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        net, styles = mlp(), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(net, init_device_mesh("cpu", (1,)), styles)
        x = torch.randn(101, 4, dtype=torch.float64, requires_grad=True)
        with pytest.warns(UserWarning, match="unverified"):
            found = measured(snugfit.fit(net, "min"), [x], [x, net[0].bias])[0]
        expected = measured(net, [x], [x, net[0].bias])[0]
        assert_close((found[0], found[1][0]), (expected[0], expected[1][0]))
        assert_close(found[1][1].to_local(), expected[1][1].to_local())
    finally:
        dist.destroy_process_group()
