"""Generated kernels compile for each generation of cards, within its shared memory. No card is needed."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from snugfit._estimate import Trace, example_call
from snugfit._plan.budgets import Budget
from snugfit._plan.choice import Chooser
from snugfit._plan.ledger import Ledger
from snugfit.internal.devices import assuming, card_named
from snugfit_autochunk import _fuse
from snugfit_autochunk._generate.kernel import Compilation

from .generating import prefer_kernels
from .test_generated_kernels import AMPLE, ONE_KERNEL, PRODUCTS, STEPS, gated, norm

CARDS = "A100-80GB", "RTX3090", "RTX4090", "H200", "B200", "RTX5090"


def three_products(x, a, b, c, down):
    z = norm(x)
    return F.linear(F.linear(z, a) * F.linear(z, b).sigmoid() + F.linear(z, c), down)


# Products take the most shared memory at the widest sides that they are generated for.
WIDE = {
    f"{name} of {width}": (function, *shapes)
    for width in (128, 256)
    for name, (function, *shapes) in {
        "a gated layer": (gated, (4096, width), (width,), (width,), *[(1024, width)] * 2, (width, 1024)),
        "a square gated layer": (gated, (4096, width), (width,), (width,), *[(width, width)] * 3),
        "three products": (three_products, (4096, width), *[(512, width)] * 3, (width, 512)),
    }.items()
}
CASES = [
    *((name, case, False) for name, case in (ONE_KERNEL | PRODUCTS | WIDE).items()),
    *((name, case, True) for name, case in (STEPS | WIDE).items()),
]


def invocations_of(card, function, shapes, learns):
    def called(*inputs):
        return function(*inputs).sin().sum() if learns else function(*inputs)

    inputs = [torch.empty(x, dtype=torch.bfloat16, device="meta", requires_grad=learns) for x in shapes]
    with assuming(card), mock.patch.object(_fuse, "Compilation", return_value=Compilation()) as made:
        chooser = Chooser(Budget.parse(AMPLE), True, False, lambda device: 0)
        chooser.for_whole_call(Trace(example_call(called, inputs, None), torch.device("cuda", 0)), Ledger())
    return made.return_value.invocations.values()


def compile_case(name, at):
    """Returns the shared memory of each kernel that fits, and the card's."""
    from other_cards import SHARED_BYTES, pretend

    card, (_, (function, *shapes), learns) = card_named(name), CASES[at]
    capability, compiled, taken = 10 * card.capability[0] + card.capability[1], [], []
    prefer_kernels(setattr)
    pretend(capability, compiled.append)
    for invocation in invocations_of(card, function, shapes, learns):
        for launcher, dtypes in invocation.launchers():
            launcher([torch.empty(1, dtype=each) for each in dtypes])
            taken.append(compiled[-1].metadata.shared)
            assert "wgmma" not in compiled[-1].asm["ptx"], "ptxas miscompiles kernels with several of these"
    return taken, SHARED_BYTES[capability]


@pytest.fixture(scope="module")
def compiler(pytestconfig):
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(exec, f"import sys; sys.path.append({str(pytestconfig.rootpath)!r})").result()
        yield pool


@pytest.mark.parametrize(
    ("card", "at"),
    [
        pytest.param(
            card,
            at,
            id=f"{card}-{name}{'-step' * learns}",
            marks=() if (card, name, learns) == ("H200", "a gated layer of 128", False) else pytest.mark.slow,
        )
        for card in CARDS
        for at, (name, _, learns) in enumerate(CASES)
    ],
)
def test_they_fit_the_card(card, at, compiler):
    taken, available = compiler.submit(compile_case, card, at).result()
    assert taken and max(taken) <= available
