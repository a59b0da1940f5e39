"""A kernel's arguments at a new size come from formulas, and are those that a new design would give."""

import math
from unittest import mock

import pytest

import snugfit
from snugfit_autochunk._generate import kernel as kernel_module
from snugfit_autochunk._generate.design import Design
from snugfit_autochunk._generate.formulas import Formulas
from snugfit_autochunk._generate.kernel import Kernel

from .generating import check_rounding, half_of, kernels_in
from .test_generated_kernels import AMPLE, ONE_KERNEL, PRODUCTS, inputs_of

CASES = ONE_KERNEL | PRODUCTS
# Each case, and the size in it that changes.
CHANGING = {
    "activations": 7,
    "choices": 37,
    "a transposition": 70,
    "rotary embedding": 19,
    "three parts": 5,
    "upsampling": 7,
    "a norm and its residual": 11,
    "a norm across memory": 67,
    "a kernel sum": 131,
    "nearest neighbours": 67,
    "sums of columns": 113,
    "a sum of all": 131,
    "moments": 83,
    "a gated layer": 43,
    "gated halves, transposed": 9,
    "a sum after a product": 131,
}


def check_sizes(name, device):
    function, *shapes = CASES[name]
    fitted, schedule, made = snugfit.fit(function, AMPLE, fuse=True), Kernel._schedule, []

    def checked(kernel, numbers):
        with mock.patch.object(kernel_module, "Formulas", side_effect=Formulas) as new:
            found = schedule(kernel, numbers)
        assert found == Design.of(kernel.recipe, kernel._inputs(iter(numbers))).schedule()
        made[-1].append(new.call_count)
        return found

    with mock.patch.object(Kernel, "_schedule", checked):
        for size in (101, 103, 89, 83, 97, 64, 65, 3, 17):
            own = [type(shape)(size if n == CHANGING[name] else n for n in shape) for shape in shapes]
            made.append([])
            check_rounding(function, inputs_of(own, half_of(device), device), fitted)
    assert made[4] and not any(made[4])


@pytest.mark.parametrize("name", CHANGING)
def test_each_size_gets_what_its_own_design_would_give(name, with_kernels):
    with_kernels(check_sizes, name)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: [-(-a // 8), math.prod([a, b, 3]), 1 / a, divmod(100, b), divmod(a, 4)],
        lambda a, b: [max(a, b) - 1, sorted([a, 6, b])],
        lambda a, b: [1 << (a - 1).bit_length(), b],
        lambda a, b: [f"{a}", len(range(b))],
        lambda a, b: [str([a]), math.sqrt(b)],
        lambda a, b: [a % 3 and b],
        lambda a, b: [a == b, isinstance(a * 1.0, float), a * math.inf],
    ],
)
def test_formulas_give_the_functions_own_result_or_none(function):
    pairs = [(a, b) for a in range(1, 12) for b in range(1, 12)]
    for first in pairs[::7]:
        formulas = Formulas(lambda given: function(*given), first)
        assert formulas.first == formulas.at(first) == function(*first)
        assert all(formulas.at(pair) in (None, function(*pair)) for pair in pairs)


def check_ranks(device):
    def function(*tensors):
        return [(x.sin() * y).exp() for x, y in zip(tensors[::2], tensors[1::2], strict=True)]

    inputs = inputs_of([(5, 7, 3), (3,), (6, 4, 2), (6, 4, 2), (9, 2, 5), (2, 5)], half_of(device), device)
    assert (
        len(kernels_in(check_rounding(function, inputs, snugfit.fit(function, AMPLE, fuse=True)).code)) == 3
    )


def test_the_same_operators_on_tensors_of_other_ranks(with_kernels):
    with_kernels(check_ranks)
