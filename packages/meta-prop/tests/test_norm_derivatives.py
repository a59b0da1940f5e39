"""Normalisations' derivatives against autograd: their numbers, memory and axis rules."""

import pytest
import torch
from torch import fx

from derivative_checks import NORMS, check_derivative, derivative_graph, filed, is_for_gradients
from snugfit._operators.values import TensorMetadata, instances
from snugfit._torch_private import plain_dispatch
from snugfit.plugin import OpCall, check_axis_rules
from snugfit_kernels._gradients import channel_norms as _channel_norms
from snugfit_meta_prop._calls.axes import axes_of
from snugfit_meta_prop._tables.axes import RULES
from snugfit_meta_prop._tables.derivatives import DERIVATIVES, Form

aten = torch.ops.aten
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 6e-2}


def cases(dtype, device, k):
    """`k` scales the images."""

    def r(*shape, dtype=dtype, grad=True):
        return (torch.randn(shape, dtype=dtype, device=device) + 0.5).requires_grad_(grad)

    def last(tensor):
        return tensor.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()

    def gapped(tensor):
        return tensor.detach()[:, :, 1:].requires_grad_()

    def batch(source, weight=None, bias=None, running=(None, None), op=aten.batch_norm.default):
        return op, source, weight, bias, *running, running[0] is None, 0.1, 1e-5, True

    def instance(*args):
        return batch(*args, op=aten.instance_norm.default)

    def group(source, *parameters):
        return aten.group_norm.default, source, 3, *parameters

    # Autocast leaves parameters in float32; only the CPU then keeps the input narrow for all of these.
    wide = torch.promote_types(dtype, torch.float32)
    mixed = wide if device == "cpu" else dtype
    rows, image, layer, rms = (
        (3, 5 * k, 7 * k),
        (2, 6, 5 * k, 3 * k),
        aten.layer_norm.default,
        aten.rms_norm.default,
    )
    running, width = (r(6, grad=False), r(6, grad=False).abs()), rows[-1:]
    return {
        "layer": (layer, r(*rows), width, r(*width), r(*width)),
        "layer of planes": (layer, r(*rows), rows[1:], r(*rows[1:])),
        "layer plain": (layer, gapped(r(*rows, 4)), [4]),
        "layer of data": (layer, r(*rows, grad=False), width, r(*width, grad=False), r(*width)),
        "layer mixed": (layer, r(*rows), width, r(*width, dtype=mixed), r(*width, dtype=mixed)),
        "rms": (rms, r(*rows), width, r(*width)),
        "rms plain": (rms, gapped(r(*rows, 4)), [4], None, 1e-3),
        "rms of one row": (rms, r(*width), width, r(*width)),
        "batch": batch(r(*image), r(6), r(6)),
        "batch last": batch(last(r(*image)), r(6), r(6)),
        "batch gapped": batch(gapped(r(*image))),
        "batch mixed": batch(r(*image), r(6, dtype=wide), r(6, dtype=wide)),
        "batch of vectors": batch(r(11 * k, 6), r(6), r(6)),
        "batch in eval": batch(r(*image), r(6), r(6), running),
        "batch frozen": batch(last(r(*image)), r(6, grad=False), None, running),
        "instance": instance(r(*image, 2), r(6), r(6)),
        "instance last": instance(last(r(1, *image[1:]))),
        "instance in eval": instance(r(*image), r(6), r(6), running),
        "group": group(r(*image), r(6), r(6)),
        "group with a zero": group(
            r(2, 6, 7 * k), (r(6, grad=False) * torch.arange(6, device=device)).requires_grad_()
        ),
        "group last": group(last(r(*image)), r(6), r(6)),
        "group of one": group(last(r(1, *image[1:])), r(6), r(6)),
        "group gapped": group(gapped(r(*image))),
        "group mixed": group(r(*image), r(6, dtype=mixed), r(6, dtype=mixed)),
    }


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_derivatives_match_autograd(dtype, device, subtests):
    for name, (op, *args) in cases(dtype, device, 7).items():
        with subtests.test(name):
            check_derivative(op, *args, tolerance=TOLERANCES[dtype])


class RuleChecker(fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target in filed(RULES, *NORMS) and is_for_gradients(target):
            assert check_axis_rules(target, *args, **kwargs) or args[0].ndim == 1  # One row has no axis.
            self.module.checked.add(target)
        return super().call_function(target, args, kwargs)


def test_every_operator_divides_rightly(device):
    module, all_cases = torch.nn.Module(), cases(torch.float64, device, 1).values()
    module.checked = set()
    for op, *args in all_cases:
        graph = derivative_graph(op, args, {}, Form.PLANNED)
        with plain_dispatch():
            RuleChecker(module, graph=graph).run(*instances(args, torch.Tensor), torch.randn_like(args[0]))
    rules = set(filter(is_for_gradients, filed(RULES, *NORMS)))
    only_on_cuda = {aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default}
    assert rules - module.checked == (only_on_cuda if device == "cpu" else set())
    entries = filed(DERIVATIVES, *NORMS)
    assert entries == {op for op, *_ in all_cases}


@pytest.mark.parametrize("shape", [(3, 4), (1, 4, 9), (3, 4, 31, 7)], ids=str)
@pytest.mark.parametrize("groups", [None, 2])
def test_half_precision_is_summed_in_float32(shape, groups, monkeypatch, device):
    if device == "cpu":  # as on CUDA
        monkeypatch.setattr(_channel_norms, "widens_to_sum", lambda dtype, *_: dtype.itemsize < 4)
    images = torch.randn(2, *shape, device=device).bfloat16()
    moments = torch.rand(2, *((shape[0], groups) if groups else shape[1:2]), device=device) + 0.5
    found = torch.ops.snugfit.norm_sums(*images, *moments, 1e-5)
    exact = torch.ops.snugfit.norm_sums(*images.double(), *moments.double(), 1e-5)
    torch.testing.assert_close(found, [each.float() for each in exact], rtol=1e-5, atol=1e-4)


def test_fused_rms_norm_divides_by_rows():
    source = TensorMetadata((3, 5, 8), (40, 8, 1), torch.bfloat16, torch.device("cuda", 0))
    weight, scale = (
        source._replace(shape=(8,), stride=(1,)),
        source._replace(shape=(3, 5, 1), stride=(5, 1, 1)),
    )
    for mask in ([True, False], [False, True]):
        axes = axes_of(
            OpCall(aten._fused_rms_norm_backward.default, (source, source, [8], scale, weight, mask))
        )
        assert [(axis.size, axis.reduction is not None) for axis in axes] == [(3, mask[1]), (5, mask[1])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_errors_are_at_most_twice_eagers(dtype, device):
    def gradients(op, args, seed):
        wanted = [each for each in instances(args, torch.Tensor) if each.requires_grad]
        return torch.autograd.grad(op(*args), wanted, seed)

    torch.manual_seed(0)
    for name, (op, *args) in cases(dtype, device, 7).items():
        seed = torch.randn_like(args[0]).contiguous()
        wide = [
            a.detach().double().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args
        ]
        module = fx.GraphModule(torch.nn.Module(), derivative_graph(op, args, {}, Form.PLANNED))
        with plain_dispatch():
            found = [each for each in module(*instances(args, torch.Tensor), seed)[1] if each is not None]
        for ours, eager, exact in zip(
            found, gradients(op, args, seed), gradients(op, wide, seed.double()), strict=True
        ):
            floor = 4 * torch.finfo(torch.float32).eps * exact.norm()
            assert (ours - exact).norm() <= 2 * (eager - exact).norm() + floor, name
