"""Calls that cannot be captured whole: the right result, a named gap, and the budget held around it."""

import copy
import queue

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import snugfit

pytestmark = pytest.mark.filterwarnings("ignore:The budget is unverified")
BUDGET = 3 << 19


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def wide():
    """Needs 16 MiB for 4,001 rows."""
    return nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 32))


class Around(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.before, self.middle, self.after = wide(), middle, wide()

    def forward(self, x):
        return self.after(self.middle(self.before(x)))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(wide() for _ in range(3))

    def forward(self, x):
        choice, result = x[:, :3].argmax(-1), torch.zeros_like(x)
        for at, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == at)
            if len(rows):
                result.index_add_(0, rows, expert(x[rows]))
        return result


@torch.library.custom_op("snugfit_tests::unshaped", mutates_args=())
def unshaped(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


@torch.library.custom_op("snugfit_tests::shaped", mutates_args=())
def shaped(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


shaped.register_fake(torch.empty_like)


def by_address(x):
    return x * 2 if x.data_ptr() else x


def edited_in_numpy(x):
    first = x[:, :1] + 1
    array = x.numpy()
    second = x[:, :1] * 2
    array *= 3
    x.add_(1)
    return x + first + second + float(array[0, 0])


def staged(x):
    buffer = np.zeros(32, "float32")
    for step in range(3):
        buffer[:] = step
        x = x + torch.from_numpy(buffer).to(x.device)
    return x


def accumulated_in_numpy(x):
    total = torch.from_numpy(np.zeros(32, "float32"))
    total += x.mean(0).cpu()
    return x + total.to(x.device)


def seeded(x):
    first = torch.rand(32)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        second = torch.rand(32)
    return x + (first + 2 * second + 3 * torch.rand(32)).to(x.device)


GAPS = {
    "item": (lambda x: x / x.abs().max().item(), "reads the values"),
    "branch": (lambda x: x if x.sum() > 0 else -x, "reads the values"),
    "unique rows": (lambda x: x * len(x[:, :2].round().unique(dim=0)), "unique"),
    "numpy": (lambda x: torch.from_numpy(np.sin(x.cpu().numpy())).to(x.device), "NumPy"),
    "numpy buffer": (staged, "NumPy"),
    "numpy total": (accumulated_in_numpy, "NumPy"),
    "operator with no fake kernel": (lambda x: unshaped(x), "unshaped"),
    "operator with a fake kernel": (lambda x: shaped(x), "workspace of snugfit_tests.shaped"),
    "past the dispatcher": (lambda x: torch.from_dlpack(torch.to_dlpack(x)) * 2, "tracing failed"),
    "address": (by_address, "address"),
    "seed": (seeded, "random generator"),
    "generator": (
        lambda x: x + torch.rand(32, generator=torch.Generator().manual_seed(1)).to(x),
        "generator",
    ),
}


@pytest.mark.parametrize("name", GAPS)
def test_a_gap_is_named_and_the_rest_is_fitted(name, device):
    middle, reason = GAPS[name]
    model = Around(middle() if isinstance(middle, type) else middle).to(device)
    fitted = snugfit.fit(model, 2 * BUDGET)
    with pytest.warns(UserWarning, match=f"unverified.*{reason}"):
        plan = fitted.plan(torch.randn(4001, 32, device=device))
    assert not plan.verified
    assert reason in repr(plan)
    for seed in range(2):
        x = torch.randn(4001, 32, device=device)
        torch.manual_seed(seed)
        expected = model(x), torch.rand(3)
        torch.manual_seed(seed)
        with snugfit.watch(2 * BUDGET, device=device):
            got = fitted(x)
        assert type(got) is torch.Tensor
        assert_close((got, torch.rand(3)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [3 * BUDGET, "min", "auto"])
def test_memory_shared_with_numpy_keeps_the_order_of_reads_and_writes(budget):
    model, x = Around(edited_in_numpy), torch.randn(4001, 32)
    fitted = snugfit.fit(model, budget)
    assert_close([fitted(x), fitted(x)], [model(x)] * 2, atol=1e-4, rtol=1e-4)


def test_views_stay_views_across_a_gap():
    inner = wide()

    def model(x):
        y = inner(x)
        row, scale = y[0], y.max().item()
        row.mul_(scale)
        kept = y[y[:, 0] > 0]
        y[1:] += 1
        return y, row, kept

    x = torch.randn(4001, 32)
    got = snugfit.fit(model, 2 * BUDGET)(x)
    assert_close(got, model(x))
    assert got[0].data_ptr() == got[1].data_ptr()


def test_a_refusal_past_a_gap_leads_to_a_budget_that_works():
    model, x, budget = Around(GAPS["item"][0]), torch.randn(4001, 32), 1 << 16
    for _ in range(3):
        try:
            with snugfit.watch(budget):
                got = snugfit.fit(model, budget)(x)
        except snugfit.BudgetError as error:
            assert "lower bound, as it has a gap" in str(error) and "budget that works" not in str(error)
            budget = error.minimum_bytes
    assert_close(got, model(x))


def test_gradients_cross_a_gap_inside_no_grad():
    def rescaled(x):
        with torch.no_grad():
            scale = x.abs().max().item()
        return x[x[:, 0] > 0] / scale

    model, x = Around(rescaled), torch.randn(4001, 32)
    with torch.enable_grad():
        losses = [each(x).square().mean() for each in (snugfit.fit(model), model)]
        assert_close(*[torch.autograd.grad(loss, list(model.parameters())) for loss in losses])


@pytest.mark.parametrize("gap", ["item", "boolean index"])
@torch.enable_grad()
def test_a_training_step_holds_its_budget_around_gaps(gap):
    middles = {"item": lambda x: x / x.abs().max().item(), "boolean index": lambda x: x[x[:, 0] > -0.3]}
    model = nn.Sequential(*(Around(middles[gap]) for _ in range(3)), nn.Dropout(0.2)).double()
    x, found = torch.randn(2003, 32, dtype=torch.float64), []
    for share in (None, 1 / 4, 1 / 2):
        budget = share and int(found[0][0] * share)
        model.zero_grad()
        torch.manual_seed(1)
        with snugfit.watch(budget) as usage:
            (snugfit.fit(model, budget) if share else model)(x).square().mean().backward()
        found.append((usage.peak_bytes, [weight.grad for weight in model.parameters()]))
        assert_close(found[-1][1], found[0][1])


def test_layer_drop_is_a_gap_only_if_it_can_happen():
    def plan(rate):
        model = Around(lambda x: x if torch.rand([]) < rate else x.sin())
        return snugfit.fit(model, BUDGET).plan(torch.randn(4001, 32))

    assert [plan(rate).verified for rate in (0.0, 0.1, 1.0)] == [True, False, True]
    assert ["aten.sin" in plan(rate).code for rate in (0.0, 1.0)] == [True, False]


def test_autocast_crosses_a_gap(device):
    model, x = Around(GAPS["item"][0]).to(device), torch.randn(4001, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(snugfit.fit(model, BUDGET)(x), model(x), atol=0.02, rtol=0.02)


def test_files_queues_and_hooks_see_one_real_tensor_a_call(tmp_path):
    waiting, kept, log = queue.Queue(), [], tmp_path / "log"

    def report(x):
        with open(log, "a") as file:
            file.write("called\n")
        waiting.put(x)
        kept.append(x.mean())
        return x

    model, x = Around(report), torch.randn(4001, 32)
    fitted = snugfit.fit(model, BUDGET)
    fitted.plan(x)
    assert not log.exists()
    fitted(x), fitted(x)
    assert (log.read_text(), waiting.qsize(), len(kept)) == ("called\n" * 2, 2, 2)
    assert_close((waiting.get(), kept[1]), (model.before(x), model.before(x).mean()))


def test_an_error_past_a_gap_leaves_real_tensors_on_the_model():
    class Failing(nn.Module):
        def forward(self, x):
            self.early = x * x.max().item()
            self.late = x + 1
            raise ValueError("the model's own")

    model, x = Around(Failing()), torch.randn(4001, 32)
    with pytest.raises(ValueError, match="the model's own"):
        snugfit.fit(model, 2 * BUDGET)(x)
    assert_close(model.middle.late, model.before(x) + 1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, torch.randn(3, 32))])
def test_torchscript(convert):
    model, x = Around(convert(wide())), torch.randn(4001, 32)
    for each in (model, model.middle):
        fitted = snugfit.fit(each, 2 * BUDGET)
        for _ in range(2):
            model.middle.state_dict()["0.weight"].mul_(2)
            expected = each(x)
            with snugfit.watch(2 * BUDGET):
                got = fitted(x)
            assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_lazy_modules_and_sparse_inputs():
    lazy, x = Around(nn.LazyLinear(32)), torch.randn(4001, 32)
    assert_close(snugfit.fit(lazy, 2 * BUDGET)(x), copy.deepcopy(lazy)(x))
    ends = torch.randint(4001, (2, 99))
    edges = torch.sparse_coo_tensor(ends, torch.randn(99), (4001, 4001), check_invariants=True)

    def model(edges, x):
        return lazy.after(torch.sparse.mm(edges, lazy.before(x)))

    assert_close(snugfit.fit(model, 2 * BUDGET)(edges, x), model(edges, x))


def test_an_error_that_the_model_catches_takes_its_except_branch():
    def factor_or_not(x):
        try:
            torch.linalg.cholesky(-x[:32] @ x[:32].T)
        except torch.linalg.LinAlgError:
            return -x
        return x

    model, x = Around(factor_or_not), torch.randn(4001, 32)
    with snugfit.watch(2 * BUDGET, device="cpu"):
        result = snugfit.fit(model, 2 * BUDGET)(x)
    assert_close(result, model(x))


def test_a_precision_switch_inside_the_call_is_in_force_for_its_operators():
    class Precision(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.sin.default and not args[0].is_meta:
                seen.append(torch.backends.cudnn.enabled and torch.backends.cudnn.allow_tf32)
            return func(*args, **(kwargs or {}))

    def strict(x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return x.sin()

    model, x, seen = Around(strict), torch.randn(4001, 32), []
    with pytest.warns(UserWarning, match="switches TF32"), Precision():
        result = snugfit.fit(model, 2 * BUDGET)(x)
    assert seen == [False]
    assert_close(result, model(x))


def _into_what_a_gap_gave(x, w):
    rows = x[x[:, 0] > 0]
    rows += w
    return rows


def _into_an_earlier_part(x, w):
    total = torch.zeros_like(x)
    (rows,) = torch.where(x[:, 0] > 0)
    total.index_add_(0, rows, x[rows] * w)
    return total


def _under_an_earlier_view(x, w):
    total = torch.zeros_like(x)
    view, apart = total[:, 1:], total.detach()
    total[: len(x[x[:, 0] > 0])] += w
    assert view.requires_grad
    assert not apart.requires_grad
    return view + apart[:, 1:]


@pytest.mark.parametrize("write", [_into_what_a_gap_gave, _into_an_earlier_part, _under_an_earlier_view])
def test_a_write_past_a_gap_gives_a_gradient_to_a_tensor_that_had_none(write):
    x, w = torch.randn(50, 4), torch.randn(4, requires_grad=True)

    def loss_of(x):
        y = write(x, w).sin()
        return y[y > 0.1].square().sum()

    with torch.enable_grad():
        found = torch.autograd.grad(snugfit.fit(loss_of, "min")(x), w)
        assert_close(found, torch.autograd.grad(loss_of(x), w))


def test_experts_in_a_loop_train_within_the_budget():
    model, x = Experts(), torch.randn(4001, 32)
    with torch.enable_grad():
        expected = torch.autograd.grad(model(x).square().mean(), [*model.parameters()])
        fitted = snugfit.fit(model, "6MiB")
        with snugfit.watch() as usage:
            found = torch.autograd.grad(fitted(x).square().mean(), [*model.parameters()])
    assert_close(found, expected)
    assert usage.peak_bytes <= 6 << 20


class SavesItsOwn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos(), result := x.sin())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("budget", ["min", "1GiB"])
@torch.enable_grad()
def test_a_gap_follows_a_function_that_saves_tensors(budget):
    def loss_of(x):
        y = SavesItsOwn.apply(x * 2)
        return y[y > 0].sum()

    x = torch.randn(50, 4, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x), x) for each in (snugfit.fit(loss_of, budget), loss_of)))


@pytest.mark.parametrize("budget", [1 << 30, 2 * BUDGET])
@pytest.mark.parametrize("when", ["in the call", "before the backward pass", "after it"])
@torch.enable_grad()
def test_a_tensor_hook_can_be_removed(when, budget):
    model, x, handles = wide(), torch.randn(1009, 32), []

    def loss_of(x):
        handles.append(model[0].weight.register_hook(torch.neg))
        y = model(x)
        handles.append(y.register_hook(lambda gradient: 3 * gradient))
        while when == "in the call" and handles:
            handles.pop().remove()
        return y.square().mean()

    def gradient_of(function):
        loss = function(x)
        while when == "before the backward pass" and handles:
            handles.pop().remove()
        (gradient,) = torch.autograd.grad(loss, model[0].weight)
        while handles:
            handles.pop().remove()
        return gradient

    fitted = snugfit.fit(loss_of, budget)
    assert_close([gradient_of(fitted), gradient_of(fitted)], [gradient_of(loss_of)] * 2)
    assert not model[0].weight._backward_hooks


def test_a_flop_counter_sees_the_parts():
    model, x, counts = wide(), torch.randn(1009, 32), []

    def picking(x):
        return model(x[x[:, 0] > -100])

    for function in (picking, snugfit.fit(picking, BUDGET)):
        with FlopCounterMode(display=False) as counter:
            assert_close(function(x), model(x))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


FLOATS = {
    "a divisor": lambda x, number: x / number,
    "a limit": lambda x, number: x.clamp(-number / 2, number / 3),
    "a power": lambda x, number: x.abs() ** (1 + number / 100),
    "a temperature": lambda x, number: (x[:, None, :8] * number).softmax(-1).repeat(1, 4, 1).flatten(1),
}


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("trains", [False, True])
def test_parts_are_not_planned_again_for_each_float_that_python_gives_them(name, trains, asked):
    model = Around(lambda x: FLOATS[name](x, float(x.detach().abs().numpy().max())))
    function = (lambda x: model(x).square().mean()) if trains else model
    fitted, counts = snugfit.fit(function, budget := (4 if trains else 2) * BUDGET), []
    for scale in (1, 2, 0.1, 9):
        x, found = torch.randn(4001, 32) * scale, []
        for each in (function, fitted):
            model.zero_grad()
            with torch.set_grad_enabled(trains), snugfit.watch(budget if each is fitted else None):
                result = each(x)
                if trains:
                    result.backward()
            found.append([result, *(weight.grad for weight in model.parameters())])
        assert_close(*found, atol=1e-5, rtol=1e-3)
        counts.append(len(asked.fits))
    assert counts[1] == counts[-1] > 0


@pytest.mark.parametrize("mib", [9, 10, 11])
def test_what_parts_keep_of_the_tensors_that_they_write_into_is_counted(mib):
    layers = nn.ModuleList(wide() for _ in range(6))

    def loss(x):
        total = layers[0](x)
        for layer in layers[1:]:
            total.sum().detach().numpy()
            total += layer(x)
        return total.square().mean()

    fitted, x = snugfit.fit(loss, mib << 20), torch.randn(4001, 32)
    with torch.enable_grad(), snugfit.watch(mib << 20):
        fitted(x).backward()
