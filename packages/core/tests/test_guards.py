"""No stale plan: after any change, a fitted call gives what the plain model gives."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import snugfit

pytestmark = pytest.mark.usefixtures("inference")
BUDGET = 1 << 20
FACTOR = 2.0


def check(fitted, model, *args, **kwargs):
    expected = model(*args, **kwargs)
    with snugfit.watch(BUDGET, device=args[0].device):
        got = fitted(*args, **kwargs)
    assert_close(got, expected, **({"atol": 0.02, "rtol": 0.02} if got.dtype == torch.bfloat16 else {}))


CHANGES = {
    "train": lambda m: m.train(),
    "attribute": lambda m: setattr(m, "scale", 3.0),
    "weight in place": lambda m: m.up.weight.mul_(2),
    "weight data": lambda m: setattr(m.up.weight, "data", torch.randn_like(m.up.weight)),
    "weight replaced": lambda m: setattr(m.up, "weight", nn.Parameter(torch.randn_like(m.up.weight))),
    "weight transposed": lambda m: setattr(m.up.weight, "data", m.down.weight.data.t()),
    "bias removed": lambda m: setattr(m.up, "bias", None),
    "module replaced": lambda m: setattr(m, "down", nn.Linear(512, 3, device=m.up.weight.device)),
    "state assigned": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
    "hook": lambda m: m.up.register_forward_hook(lambda module, args, out: out * 2),
    "pre-hook": lambda m: m.register_forward_pre_hook(lambda module, args: (args[0] + 1,)),
    "forward patched": lambda m: setattr(m.down, "forward", lambda x: x[:, :8] * 1),
    "class changed": lambda m: setattr(m.down, "__class__", Negated),
    "parametrised": lambda m: nn.utils.parametrizations.weight_norm(
        m.up
    ).parametrizations.weight.original0.mul_(2),
}


class Negated(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_seen(wide, change, device):
    wide, x = wide.to(device), torch.randn(1009, 8, device=device)
    fitted = snugfit.fit(wide, BUDGET)
    before = fitted(x)
    CHANGES[change](wide)
    assert not torch.equal(wide(x), before)
    check(fitted, wide, x)


def test_changed_inputs_are_seen(wide, device):
    wide = wide.to(device)
    fitted = snugfit.fit(wide, BUDGET)
    for shape in [(64, 8), (511, 8), (513, 8), (97, 8), (700, 8), (1, 8), (0, 8), (3, 401, 8), (700, 8)]:
        check(fitted, wide, torch.randn(shape, device=device))
    x = torch.randn(700, 8, device=device)
    check(fitted, wide, torch.randn(8, 700, device=device).t())
    check(fitted, wide, x[:1].expand(700, 8))
    check(fitted, wide, x, flip=True)
    check(fitted, wide, x, False)
    with torch.autocast(device, torch.bfloat16):
        check(fitted, wide, x)
    with torch.inference_mode():
        check(fitted, wide, x)
    check(fitted, wide, x)
    check(fitted, wide.double(), x.double())


def test_globals_closures_and_configuration_are_seen(wide, monkeypatch):
    offset, config, table = 0.0, types.SimpleNamespace(terms=[1.0], named={"k": 1}), np.ones(8, "float32")

    def model(x):
        return wide(x) * FACTOR + offset + sum(config.terms) * config.named["k"] + torch.from_numpy(table)

    fitted, x = snugfit.fit(model, BUDGET), torch.randn(1009, 8)
    check(fitted, model, x)
    offset = 5.0
    check(fitted, model, x)
    for change in (
        lambda: monkeypatch.setitem(globals(), "FACTOR", 3.0),
        lambda: config.terms.append(2.0),
        lambda: config.named.update(k=4),
        lambda: table.fill(7),
    ):
        change()
        check(fitted, model, x)


def test_a_global_hook_is_seen(wide):
    fitted, x = snugfit.fit(wide, BUDGET), torch.randn(1009, 8)
    fitted(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        check(fitted, wide, x)
    check(fitted, wide, x)


def test_each_value_branch_has_its_own_plan(wide, asked):
    def model(x, mask):
        return wide(x) if mask.all() else wide(x) * mask[:, None]

    fitted, x = snugfit.fit(model, BUDGET), torch.randn(1009, 8)
    for mask in [torch.ones(1009, dtype=torch.bool), torch.rand(1009) < 0.5] * 2:
        check(fitted, model, x, mask)
    assert asked.captures == 2


def test_tied_inputs_are_told_from_separate_ones(wide):
    def model(a, b):
        return wide(a) - 2 * wide(b)

    fitted, a, b = snugfit.fit(model, BUDGET), torch.randn(1009, 8), torch.randn(1009, 8)
    for pair in [(a, a), (a, b), (b, b), (b, a)]:
        check(fitted, model, *pair)


def test_a_write_into_overlapping_inputs_keeps_its_order(wide):
    def model(a, b):
        y = wide(b)
        a.add_(1)
        return y + wide(b)

    fitted, x = snugfit.fit(model, BUDGET), torch.randn(1009, 8)
    assert_close(fitted(x.clone(), x), model(x.clone(), x))
    mine, theirs = x.clone(), x.clone()
    with pytest.warns(UserWarning, match="shares memory"):
        assert_close(fitted(mine, mine[:]), model(theirs, theirs[:]))
    assert_close(mine, theirs)


def test_python_randomness_is_drawn_anew_for_each_call(wide):
    def model(x):
        return wide(x) * random.random() + np.random.rand()

    x, results = torch.randn(1009, 8), []
    for function in (model, snugfit.fit(model, BUDGET)):
        random.seed(0)
        np.random.seed(0)
        results.append([function(x) for _ in range(3)])
    assert_close(*results)


def test_an_unchanged_call_is_traced_and_planned_once(wide, asked):
    fitted = snugfit.fit(wide, BUDGET)
    for _ in range(3):
        wide.up.weight.add_(0.1)
        check(fitted, wide, torch.randn(1009, 8))
    assert (asked.captures, len(asked.fits)) == (1, 1)


def test_new_modules_leave_a_trace_current_once_torch_has_compiled_something(wide, asked, inference):
    torch.compile(torch.nn.Tanh(), backend="eager")(torch.ones(2))
    layers, x = torch.nn.ModuleList([wide, wide]), torch.randn(1009, 8)
    fitted, others = snugfit.fit(lambda x: layers[:1][0](x), 1 << 20), []  # A slice makes a module.
    for _ in range(3):
        others.append(torch.nn.ReLU())
        assert_close(fitted(x), wide(x))
    assert asked.captures == 1


def test_a_value_that_is_kept_on_one_of_torchs_classes_is_seen(wide, monkeypatch, inference):
    monkeypatch.setattr(torch.nn.Linear, "gains", [2], raising=False)
    fitted, x = snugfit.fit(lambda x: wide(x) * wide.up.gains[0], 1 << 20), torch.randn(1009, 8)
    fitted(x)
    torch.nn.Linear.gains[0] = 3
    assert_close(fitted(x), wide(x) * 3)


def test_a_registration_hook_that_goes_leaves_a_trace_current(wide):
    from snugfit._plan.traces import Trace

    with torch.nn.modules.module.register_module_parameter_registration_hook(lambda *args: None):
        trace = Trace(snugfit.plugin.Call(wide, (torch.ones(2, 8),), {}))
    assert trace.capture.is_current()
