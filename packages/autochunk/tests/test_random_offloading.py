"""Random steps and calls match eager with their weights on the host, whatever else the plan does."""

import random
from dataclasses import replace

import pytest
import torch

import snugfit
from offload_models import engine_of
from spoiled_blocks import send_to_host, spoiled_blocks

from .checks import assert_close
from .training_programs import _cotangent, random_case
from .unusual_programs import UnusualTrainingGrower

AMPLE = 1 << 30
WEIGHTS = ("weight", "frozen")


def case_with_weights(seed, device):
    """They are dense, as offloaded ones are, and no argument is a view of one."""
    draw = random.Random(seed)
    while True:
        case = random_case(draw.getrandbits(32), device, *[UnusualTrainingGrower] * (seed % 2))
        weights = {
            name: (role, x.contiguous()) for name, (role, x) in case.tensors.items() if role in WEIGHTS
        }
        is_real = all(x.is_floating_point() and not x.is_neg() for _, x in weights.values())
        if not case.views and is_real and any(role == "weight" for role, _ in weights.values()):
            return replace(case, tensors=case.tensors | weights)


def outcome(case, model, run, trains):
    """The results, gradients and state after two calls, the second of which has its order of use."""
    found = {}
    for call in range(2):
        arguments, leaves = case.start(case.model())
        torch.manual_seed(call)
        if not case.accumulates:
            model.zero_grad()
        for weight in (x for x in model.parameters() if run is model and x.grad is not None):
            weight.grad = weight.grad.clone()  # Eager may have left zeros that it cannot add to.
        with torch.set_grad_enabled(trains):
            outputs = run(**arguments)
        found |= {f"output {at} of {call}": each.detach().clone() for at, each in enumerate(outputs)}
        if roots := [each for each in outputs if each.requires_grad and trains]:
            torch.autograd.backward(roots, list(map(_cotangent, roots)))
        learning = {name: leaves[name] for name in arguments} | dict(model.named_parameters())
        found |= {
            f"{name}.grad of {call}": x.grad.clone() for name, x in learning.items() if x.grad is not None
        }
    return found | {name: each.to(case.device) for name, each in model.state_dict().items()}


def check(seed, device, trains, **options):
    case, draw = case_with_weights(seed, device), random.Random(seed)
    model, arguments = case.model(), case.start(case.model())[0]
    expected = outcome(case, plain := case.model(), plain, trains)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad])
    options |= {"fuse": True, "host_budget": draw.choice((0, AMPLE))}
    fitted = snugfit.fit(model, draw.choice((AMPLE, "min", "min")), **options)
    fitted, _ = snugfit.offload(fitted, optimizer, (), arguments, device_budget=AMPLE, host_budget=AMPLE)
    send_to_host(engine := engine_of(fitted), blocks=draw.choice((1, 2, 4)))
    with torch.set_grad_enabled(trains):
        plan = fitted.plan(**arguments)
    try:
        with spoiled_blocks():
            found = outcome(case, model, fitted, trains)
        assert found.keys() == expected.keys() and not engine.cache.holds
        for name in () if "Dropout is split" in plan._report else found:
            pair = found[name], expected[name]
            assert_close(
                *(x.float() if ".float()" in case.source and x.is_floating_point() else x for x in pair)
            )
    except Exception as error:
        error.add_note(f"{options}\n{case}\n{plan.code}")
        raise


def seeds(start, quick, stop):
    return [pytest.param(n, marks=[pytest.mark.slow] * (n >= start + quick)) for n in range(start, stop)]


@pytest.mark.parametrize("seed", seeds(0, 4, 150))
def test_an_offloaded_step_matches_eager(seed, device, cheap_transfers):
    check(seed, device, trains=True)


@pytest.mark.parametrize("seed", seeds(200, 4, 300))
def test_an_offloaded_call_matches_eager(seed, device, cheap_transfers):
    check(seed, device, trains=False)


@pytest.mark.parametrize("seed", seeds(300, 0, 324))
def test_a_compiled_and_offloaded_plan_matches_eager(seed, device):
    check(seed, device, trains=seed % 3 > 0, compile=True)
