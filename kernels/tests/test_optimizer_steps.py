"""optimizer_step against torch.optim, by each route."""

import contextlib
import itertools
import math
import operator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from snugfit_kernels._optimizers import steps
from snugfit_kernels._optimizers.steps import optimizer_step
from snugfit_kernels._optimizers.twins import Adam, Sgd, adam_twin, sgd_twin

bf16, fp16, fp32, fp64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
ADAM = {"lr": 0.03, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "decoupled": False}
SGD = {"lr": 0.03, "momentum": 0, "dampening": 0, "nesterov": False, "weight_decay": 0}
# The rule, its number of state tensors, and its options.
RULES = {
    "adam": (Adam, 2, ADAM),
    "adam with a penalty": (Adam, 2, ADAM | {"weight_decay": 0.1, "eps": 0.01}),
    "adam without averages": (Adam, 2, ADAM | {"betas": (0.0, 0.0)}),
    "adamw": (Adam, 2, ADAM | {"weight_decay": 0.1, "decoupled": True}),
    "amsgrad": (Adam, 3, ADAM | {"betas": (0.3, 0.5), "weight_decay": 0.1, "decoupled": True}),
    "sgd": (Sgd, 0, SGD | {"weight_decay": 0.1, "dampening": 0.5}),
    "dampened": (Sgd, 1, SGD | {"momentum": 0.9, "dampening": 0.3}),
    "nesterov": (Sgd, 1, SGD | {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
}
STATE = {Adam: ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), Sgd: ("momentum_buffer",)}
# Length, dtypes of the master, the gradient and the rounded weights, and the gradient's scale.
LAYOUTS = [
    (0, fp32, bf16, bf16, 1),
    (1, fp32, fp32, None, 1),
    (1031, fp32, bf16, bf16, 0.37),
    (1024, fp32, fp16, fp16, 2**-10),
    (37, fp32, fp32, fp32, -1.7),
    (131, fp32, bf16, None, 1),
    (67, fp64, fp64, fp32, 1),
    (1031, fp64, bf16, bf16, -0.37),
]
GUARD = 7.0


def take_step(rule, number, master, gradient, state, rounded=None, scale=1.0, call=operator.call):
    kind, _, options = RULES[rule]
    options = dict(options)
    if kind is Adam:
        options["beta1"], options["beta2"] = options.pop("betas")
    numbers = kind(number if kind is Adam else number == 1, **options)
    call(optimizer_step, numbers, master, gradient, *state, rounded=rounded, gradient_scale=scale)


def reference(rule, weight):
    rule_class, count, options = RULES[rule]
    if rule_class is Sgd:
        return torch.optim.SGD([weight], **options, foreach=False)
    options = dict(options)
    kind = torch.optim.AdamW if options.pop("decoupled") else torch.optim.Adam
    return kind([weight], **options, amsgrad=count == 3, foreach=False)


def guarded(values, offset, device):
    """A copy that starts `offset` elements into its buffer."""
    buffer = torch.full((offset + len(values) + 3,), GUARD, dtype=values.dtype, device=device)
    return buffer[offset:-3].copy_(values)


def guards_hold(tensor):
    return (torch.cat([tensor._base[: tensor.storage_offset()], tensor._base[-3:]]) == GUARD).all()


@pytest.fixture(params=["cpu", "twin", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def route(request, monkeypatch):
    call = operator.call
    monkeypatch.setattr(steps, "_CPU_BLOCK_PER_THREAD", 101)
    if request.param == "twin":
        for name, twin in (("cpu_fused_adam", adam_twin), ("cpu_fused_sgd", sgd_twin)):
            monkeypatch.setattr(steps, name, lambda rule, m, g, *s, twin=twin: twin(rule, m, g.clone(), *s))
    if request.param == "interpreter":
        pool = request.getfixturevalue("interpreter")

        def call(function, *args, **options):  # tensors sent to a process share their memory with it
            pool.submit(function, *args, **options).result()

    device = "cuda" if request.param == "cuda" else "cpu"
    return SimpleNamespace(name=request.param, device=device, step=partial(take_step, call=call))


@pytest.mark.parametrize("rule", RULES)
def test_steps_equal_torch_optim(rule, route):
    torch.manual_seed(0)
    rule_class, count, _ = RULES[rule]
    for length, dtype, gradient_dtype, rounded_dtype, scale in LAYOUTS:
        if route.name == "interpreter" and dtype == fp64:
            continue  # no kernel takes it
        if route.name == "interpreter" and rounded_dtype == bf16:
            rounded_dtype = fp16  # the interpreter does not round to bfloat16 as a card does
        weight = torch.randn(length, dtype=dtype)
        optimizer, master = reference(rule, weight), guarded(weight, 1, route.device)
        blank = torch.full_like(weight, 0 if rule_class is Adam else math.nan)
        state = [guarded(blank, offset, route.device) for offset in (3, 0, 6)[:count]]
        rounded = rounded_dtype and guarded(blank.to(rounded_dtype), 5, route.device)
        for number in (1, 2, 3):
            values = (torch.randn(length) / scale).to(gradient_dtype)
            weight.grad = values.to(dtype) * scale
            optimizer.step()
            gradient = guarded(values, number, route.device)
            route.step(rule, number, master, gradient, state, rounded, scale)
            assert torch.equal(gradient.cpu(), values)
        expected = [weight, *(optimizer.state[weight][name] for name in STATE[rule_class][:count])]
        for got, wanted in zip([master, *state], expected, strict=True):
            tolerance = 2 * torch.finfo(dtype).eps
            size = wanted.abs().max().item() if length else 0
            assert_close(got.cpu(), wanted, rtol=tolerance, atol=tolerance * size)
            assert guards_hold(got)
        if rounded is not None:
            assert torch.equal(rounded, master.to(rounded_dtype)) and guards_hold(rounded)


@pytest.mark.parametrize("dtype", [bf16, fp16])
def test_ties_round_to_even(dtype, route):
    if route.name == "interpreter" and dtype == bf16:
        pytest.skip("The interpreter does not round to bfloat16 as a card does.")
    gap = torch.finfo(dtype).eps
    master = torch.tensor([1 + gap / 2, 1 + 3 * gap / 2, -1 - 0.75 * gap, math.inf], device=route.device)
    for rule in ("adam", "dampened"):
        gradient, *state = (torch.zeros_like(master) for _ in range(1 + RULES[rule][1]))
        route.step(rule, 1, master, gradient, state, rounded := torch.zeros_like(master, dtype=dtype))
        assert rounded.tolist() == [1, 1 + 2 * gap, -1 - gap, math.inf]


def test_a_late_step_is_corrected_as_torch_does(route):
    weight, gradient, mean, squares = (torch.rand(67) + 0.5 for _ in range(4))
    master, slope, *state = (each.to(route.device, copy=True) for each in (weight, gradient, mean, squares))
    optimizer, weight.grad = reference("adamw", weight), gradient
    optimizer.state[weight] = {"step": torch.tensor(700.0), "exp_avg": mean, "exp_avg_sq": squares}
    optimizer.step()
    route.step("adamw", 701, master, slope, state)
    assert_close(master.cpu(), weight, rtol=3e-7, atol=0)


def operands(rule, length, gradient_dtype=bf16, dtype=fp32):
    """The master, gradient, state and rounded weights."""
    torch.manual_seed(0)
    master, *state = (torch.rand(length, dtype=dtype) for _ in range(1 + RULES[rule][1]))
    return master, torch.randn(length).to(gradient_dtype), state, torch.zeros(length, dtype=bf16)


def peak_on_cpu(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


@pytest.mark.parametrize("rule", ["amsgrad", "nesterov"])
@pytest.mark.parametrize("dtypes", [(bf16, fp32), (fp32, fp32), (fp16, fp64)])
@pytest.mark.parametrize("length", [3, 1031, 1_000_003])
def test_the_cpu_holds_one_block_of_temporaries(rule, dtypes, length):
    master, *rest = operands(rule, length, *dtypes)
    peak = peak_on_cpu(lambda: take_step(rule, 2, master, *rest, 0.3))
    block_bytes = min(length, 2**18 * torch.get_num_threads()) * master.itemsize
    assert block_bytes <= peak <= min(block_bytes + 16, 2 * master.nbytes)


def test_the_cpu_does_not_copy_a_gradient_that_is_ready():
    tensors = operands("adamw", 1031, fp32)
    assert peak_on_cpu(lambda: take_step("adamw", 2, *tensors)) <= 4


@pytest.mark.parametrize("rule", ["amsgrad", "nesterov"])
def test_torchs_modes_change_nothing(rule):
    expected = operands(rule, 131)
    take_step(rule, 2, *expected, 0.3)

    def step_under(mode, tensors):
        with mode():
            take_step(rule, 2, *tensors, 0.3)
        assert_close(tensors, expected, rtol=0, atol=0)

    modes = torch.enable_grad, torch.inference_mode, partial(torch.autocast, "cpu")
    for mode in (*modes, partial(torch.device, "meta")):
        master, gradient, state, rounded = operands(rule, 131)
        step_under(mode, (master.requires_grad_(), gradient, state, rounded.requires_grad_()))
        assert master.grad_fn is None and rounded.grad_fn is None
    with torch.inference_mode():
        tensors = operands(rule, 131)
    with ThreadPoolExecutor(1) as worker:
        worker.submit(step_under, contextlib.nullcontext, tensors).result()


def test_a_buffer_is_left_alone_without_momentum():
    master, gradient, _, _ = operands("sgd", 37)
    take_step("sgd", 1, master, gradient, [buffer := torch.ones(37)])
    assert (buffer == 1).all()


def test_bad_operands_are_named():
    good = torch.zeros(4)
    for error, words, rule, number, *tensors in [
        (ValueError, "one length", "sgd", 1, good, good[:3], []),
        (ValueError, "one length", "sgd", 1, good, good, [], good[:3]),
        (ValueError, "1-D", "sgd", 1, good.view(2, 2), good.view(2, 2), []),
        (ValueError, "contiguous", "dampened", 1, good, good, [torch.zeros(8)[::2]]),
        (ValueError, "one device", "sgd", 1, good, good.to("meta"), []),
        (ValueError, "needs a momentum_buffer", "dampened", 1, good, good, []),
        (ValueError, "from 1", "adam", 0, good, good, [good, good]),
        (TypeError, "float32 or float64", "sgd", 1, good.half(), good.half(), []),
        (TypeError, "float32 or float64", "adam", 1, good, good, [good, good.double()]),
        (TypeError, "a gradient in", "sgd", 1, good, good.double(), []),
        (TypeError, "floating dtype", "sgd", 1, good, good, [], good.int()),
    ]:
        with pytest.raises(error, match=words):
            take_step(rule, number, *tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["adamw", "nesterov"])
def test_a_card_steps_past_two_to_the_31_elements_without_temporaries(rule):
    """Needs 32 GiB."""
    length, tail = 2**31 + 1031, 4099
    master, gradient, state, rounded = expected = operands(rule, tail)
    whole = [torch.zeros(length, dtype=t.dtype, device="cuda") for t in (master, gradient, *state, rounded)]
    for large, small in zip(whole, (master, gradient, *state, rounded), strict=True):
        large[-tail:] = small
    take_step(rule, 2, *expected, 0.3)
    torch.cuda.reset_peak_memory_stats()
    take_step(rule, 2, *whole[:2], whole[2:-1], whole[-1], 0.3)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    for large, small in zip([whole[0], *whole[2:-1]], (master, *state), strict=True):
        assert_close(large[-tail:].cpu(), small, rtol=5e-7, atol=5e-7)
        assert large[:-tail].min() == large[:-tail].max() == 0
    assert torch.equal(whole[-1][-tail:], whole[0][-tail:].bfloat16())
