"""Random programs in float32, with a generated kernel wherever there can be one."""

import random
from contextlib import contextmanager

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import snugfit

from . import checks, programs, training_programs
from .generating import kernels_in
from .test_random_sizes import Resizable, resized
from .test_random_training import minimum_of

SEEDS_PER_TEST = 4


def narrowed(tensor):
    """Programs are grown in float64, which no kernel takes."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def in_float32(source):
    return source.replace("float64", "float32").replace(".double()", ".float()")


def is_well_conditioned(wide, narrow):
    """Otherwise another rounding may give another result."""
    pairs = ((a.double(), b.double()) for a, b in zip(wide, narrow, strict=True) if a.numel())
    return all(
        torch.allclose(a, b, 0, 1e-5 * max(a.nan_to_num(0, 0, 0).abs().max().item(), 1), equal_nan=True)
        for a, b in pairs
    )


@contextmanager
def noting(text):
    try:
        yield
    except Exception as error:
        error.add_note(text)
        raise


def function_of(source, device):
    scope = {"torch": torch, "F": torch.nn.functional, "inf": float("inf"), "DEVICE": device}
    exec(source, scope)
    return scope["program"]


def check_program(seed, device):
    """At several sizes, within a budget that needs loops. Returns how many kernels ran."""
    draw, program, count = random.Random(seed), programs.Program(seed), 0
    tensors = program._inputs
    resizable = Resizable(program.source, tensors, draw)
    source = in_float32(resizable.source)
    wide, function, fitted = function_of(resizable.source, "cpu"), function_of(source, device), None
    for changes in resizable.sizes()[:5]:
        try:
            program._inputs = {name: resized(each, changes) for name, each in tensors.items()}
            # It refuses fewer keys than values, where the fused kernel would read past the keys.
            with sdpa_kernel(SDPBackend.MATH):
                exact = checks.run(wide, program.inputs(), "cpu")
            program._inputs = {name: narrowed(each) for name, each in program._inputs.items()}
            expected = checks.run(function, program.inputs(device), device)
            if not is_well_conditioned(exact.outputs, [each.cpu() for each in expected.outputs]):
                continue
        except (RuntimeError, ValueError, IndexError, TypeError, ArithmeticError):
            continue
        with noting(f"seed {seed}, sizes {changes}\n{program}"), torch.no_grad():
            if fitted is None:
                least = snugfit.fit(function, "min", fuse=False).plan(*program.inputs(device))
                budget = int(least.peak_bytes**0.4 * least.eager_peak_bytes**0.6 * draw.uniform(1.1, 2))
                fitted = snugfit.fit(function, budget, fuse=True)
            try:
                found = checks.run(fitted, program.inputs(device), device)
            except snugfit.BudgetError:
                continue
            plan = fitted.plan(*program.inputs(device))
            with noting(plan.code):
                checks.assert_same(found, expected)
                assert "failed" not in plan._report, plan
                assert not plan.verified or found.peak_bytes <= min(plan.peak_bytes, budget)
            count += len(kernels_in(plan.code))
    return count


def check_step(seed, device):
    case = training_programs.random_case(seed)
    exact = training_programs.Checker(case).eager
    case.source, case.device = in_float32(case.source), device
    case.tensors = {name: (role, narrowed(each)) for name, (role, each) in case.tensors.items()}
    try:
        checker = training_programs.Checker(case)
    except RuntimeError:  # It mixes in float64 by another name.
        return 0
    wide, narrow = (
        [*(x.cpu() for x, _ in step.outputs), *(x.cpu() for x in step.gradients.values() if x is not None)]
        for step in (exact, checker.eager)
    )
    if not is_well_conditioned(wide, narrow):
        return 0
    plans = [checker.check(1 << 40, fuse=True)]
    low, high = minimum_of(checker), plans[0].eager_peak_bytes
    plans.append(checker.check(max(low, int(low**0.7 * high**0.3)), fuse=True))
    return sum(len(kernels_in(each.code)) for each in plans)


def groups(count):
    return [pytest.param(each, marks=[pytest.mark.slow] * bool(each)) for each in range(count)]


@pytest.mark.parametrize("check", [check_program, check_step])
@pytest.mark.parametrize("group", groups(30))
def test_they_match_eager_within_the_budget(group, check, with_kernels):
    seeds = range(group * SEEDS_PER_TEST, (group + 1) * SEEDS_PER_TEST)
    assert sum(with_kernels(check, seed) for seed in seeds)
