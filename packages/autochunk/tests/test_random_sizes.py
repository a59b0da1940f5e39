"""One fitted random program, called at many sizes, matches eager and holds its budget at each."""

import random
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

import snugfit
from snugfit_autochunk._plan import building, inference, sized
from snugfit_autochunk._plan.planner import Planner

from . import checks, training_programs
from .programs import Program
from .test_random_programs import ArbitraryLoops, nest_small_loops  # noqa: F401
from .unusual_programs import UnusualGrower

AMPLE = 1 << 40
EAGER_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, TypeError, ArithmeticError, NameError)
SEEDS_PER_TEST = 8


class Resizable:
    """A program in which up to two lengths of the inputs vary, wherever its source names them too."""

    def __init__(self, source, tensors, draw):
        places = {n: f"{name}.shape[{dim}]" for name, x in tensors.items() for dim, n in enumerate(x.shape)}
        long = [n for n in sorted(places) if n > 4]
        self.lengths, self._draw = draw.sample(long, min(len(long), draw.choice((1, 1, 2)))), draw
        header, body = source.split("\n", 1)
        for at, length in enumerate(self.lengths):
            body = f"    n{at} = {places[length]}\n" + re.sub(rf"(?<![\w.]){length}(?![\w.])", f"n{at}", body)
        self.source = f"{header}\n{body}"

    def sizes(self):
        """Two ordinary ones, and then 0, 1, equal lengths and others in any order."""
        first = [[n + more + at for at, n in enumerate(self.lengths)] for more in (0, 5)]
        equal = [[n] * len(self.lengths) for n in (0, 1, 2, max(self.lengths, default=3))]
        others = [[self._draw.randint(2, n + 8) for n in self.lengths] for _ in range(5)]
        later = self._draw.sample([*equal, *others], len(equal) + len(others))
        return [dict(zip(self.lengths, each, strict=True)) for each in (*first, *later)]


def resized(tensor, changes):
    shape = [changes.get(size, size) for size in tensor.shape]
    if shape == list(tensor.shape) or not tensor.numel():
        return tensor
    order = sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))
    made = torch.empty_permuted(shape, order, dtype=tensor.dtype)
    generator = torch.Generator().manual_seed(sum(shape))
    if not tensor.is_floating_point():
        return made.random_(max(min(int(tensor.max()) + 1, *changes.values()), 1), generator=generator)
    made.normal_(std=float(tensor.abs().mean()), generator=generator)
    return made.abs_() if (tensor >= 0).all() else made


@pytest.fixture
def bounds(monkeypatch):
    """The peak that was vouched for, each time that a plan with symbols served a call."""
    found, bound = [], sized.SizedPlan.bound

    def noting(self, values):
        answer = bound(self, values)
        found.extend([answer[1]] if answer else [])
        return answer

    monkeypatch.setattr(sized.SizedPlan, "bound", noting)
    return found


def check_inference(seed, device, bounds, kind=None, is_tight=True):
    """Returns how many calls ran, and how many of those a plan with symbols served."""
    draw, program, counts = random.Random(seed), Program(seed, device, kind), Counter()
    tensors = program._inputs
    resizable = Resizable(program.source, tensors, draw)
    scope, on_cpu = ({**program.function.__globals__, "DEVICE": each} for each in (device, "cpu"))
    for table in (scope, on_cpu):
        exec(compile(resizable.source, f"<program {seed}>", "exec"), table)
    with torch.no_grad():
        least = snugfit.fit(scope["program"], "min").plan(*program.inputs())
    budget = int(draw.uniform(1.5, 4) * least.peak_bytes) + 1 if is_tight else AMPLE
    fitted = snugfit.fit(scope["program"], budget, fuse=True)
    for changes in resizable.sizes():
        program._inputs = {name: resized(each, changes) for name, each in tensors.items()}
        # A length may stand for a factor too, and eager would fill the machine.
        with torch.no_grad(), suppress(snugfit.SnugfitError, *EAGER_ERRORS):
            if snugfit.estimate(scope["program"], program.inputs()).peak_bytes > 1 << 30:
                continue
        try:
            if device != "cpu":  # There, an index that is out of range would end the process's use of it.
                on_cpu["program"](*program.inputs("cpu"))
            expected = checks.run(scope["program"], program.inputs(), device)
        except EAGER_ERRORS:
            continue
        try:
            with suppress(snugfit.BudgetError):
                bounds.clear()
                found = checks.run(fitted, program.inputs(), device)
                counts.update(calls=1, served=bool(bounds))
                vouched = bounds[-1:]
                checks.assert_same(found, expected)
                with torch.no_grad():
                    plan = fitted.plan(*program.inputs())
                assert "failed" not in plan._report, plan
                limits = [budget, plan.peak_bytes, *vouched]
                assert not plan.verified or found.peak_bytes <= min(limits), (found.peak_bytes, limits)
        except Exception as error:
            error.add_note(f"seed {seed}, budget {budget}, sizes {changes}\n{program}\n{resizable.source}")
            raise
    return counts


def seeds_of(group):
    return range(group * SEEDS_PER_TEST, (group + 1) * SEEDS_PER_TEST)


def groups(quick, count):
    return [pytest.param(each, marks=[pytest.mark.slow] * (each != quick)) for each in range(count)]


@pytest.mark.parametrize("group", groups(0, 12))
def test_programs_match_eager_at_every_size(group, device, bounds):
    kind = UnusualGrower if group % 3 == 2 else None
    counts = sum((check_inference(seed, device, bounds, kind) for seed in seeds_of(group)), Counter())
    assert counts["served"] >= counts["calls"] / 4 > 0


@pytest.mark.parametrize("group", groups(1, 24))
@pytest.mark.slow
def test_any_loop_that_the_search_finds_is_right_at_every_size(
    group, device, bounds, monkeypatch, cheap_transfers
):
    loops = ArbitraryLoops()

    def arbitrary(may_fail, report, catalogue, budget, host_bytes):
        planner = Planner(catalogue, host_bytes=1 << 60)
        return building.built_from(catalogue, planner.decide(loops.path(planner), 0))

    monkeypatch.setattr(inference, "_within", arbitrary)
    counts = Counter()
    for seed in seeds_of(group):
        loops.random.seed(seed)
        counts += check_inference(seed + 1000, device, bounds, is_tight=False)
    assert counts["served"] >= counts["calls"] / 4 > 0
    assert loops.streamed


def check_training(seed, device, bounds):
    draw, case, counts = random.Random(seed), training_programs.random_case(seed, device), Counter()
    resizable = Resizable(case.source, {name: x for name, (_, x) in case.tensors.items()}, draw)
    as_argument = {"weight": "leaf", "frozen": "data", "buffer": "data"}
    roles = {
        name: as_argument.get(role, role) if set(x.shape) & set(resizable.lengths) else role
        for name, (role, x) in case.tensors.items()
    }

    def at(changes):
        tensors = {name: (roles[name], resized(x, changes)) for name, (_, x) in case.tensors.items()}
        return replace(case, source=resizable.source, tensors=tensors)

    first = training_programs.Checker(at({}))
    budget, model = int(draw.uniform(1.1, 3) * first.estimate()), first.case.model()
    fitted = snugfit.fit(model, budget, fuse=True)
    for changes in resizable.sizes():
        try:
            if device != "cpu":
                training_programs.Checker(replace(at(changes), device="cpu"))
            checker = training_programs.Checker(at(changes))
        except EAGER_ERRORS:
            continue
        try:
            with suppress(snugfit.BudgetError):
                bounds.clear()
                found = training_programs.take_step(checker.case, model, fitted, checker._cotangents)
                counts.update(calls=1, served=bool(bounds))
                plan = fitted.plan(**checker.case.start(model)[0])
                same_rng = "Dropout is split" not in plan._report
                training_programs.assert_same(found, checker.eager, same_rng, ".float()" in case.source)
                assert "failed" not in plan._report, plan
                is_bounded = plan.verified and "yield" in plan.code and not case.reads_inputs
                assert not is_bounded or found.peak_bytes <= min(budget, max(bounds, default=budget))
        except Exception as error:
            error.add_note(f"seed {seed}, budget {budget}, sizes {changes}\n{checker.case}")
            raise
    return counts


@pytest.mark.parametrize("group", groups(0, 30))
def test_steps_match_eager_at_every_size(group, device, bounds):
    counts = sum(
        (check_training(seed, device, bounds) for seed in range(3 * group, 3 * group + 3)), Counter()
    )
    assert counts["calls"] > 3
    assert counts["served"] or group
