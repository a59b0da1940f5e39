"""Runs a call both ways, and compares all that a caller could observe."""

import re
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves

import snugfit

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
TOLERANCES |= {torch.complex128: 1e-9, torch.complex64: 1e-4}
# The last is a gap: eager multiplies empty tensors of two dtypes, which the meta device refuses.
_UNUSUAL_REASONS = "workspace of aten|shares memory|sure to fit|expected scalar type"


@dataclass
class Run:
    outputs: list
    inputs: list
    peak_bytes: int
    next_draw: float


def run(function, inputs, device):
    torch.manual_seed(0)
    with torch.no_grad(), snugfit.watch(device=device) as usage:
        outputs = function(*inputs)
    return Run(tree_leaves(outputs), list(inputs), usage.peak_bytes, torch.rand((), device=device).item())


def assert_close(found, expected):
    """Rounding errors scale with the largest value, not with each."""
    tolerance = TOLERANCES.get(expected.dtype, 0)
    finite = expected[expected.isfinite()] if tolerance else expected[None][:0]
    scale = max(finite.abs().max().item(), 1) if finite.numel() else 1
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=lambda dim: -tensor.stride(dim))).is_contiguous()


def _strides(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _sharing(result):
    pointers = [
        each.untyped_storage().data_ptr() for each in (*result.inputs, *result.outputs) if each.numel()
    ]
    return [pointers.index(pointer) for pointer in pointers]


def assert_same(found, expected):
    for ours, theirs in zip(found.outputs + found.inputs, expected.outputs + expected.inputs, strict=True):
        assert_close(ours, theirs)
        assert (ours.is_conj(), ours.is_neg()) == (theirs.is_conj(), theirs.is_neg()), "lazy views differ"
        if _is_dense(theirs) and theirs.numel():
            assert _strides(ours) == _strides(theirs)
    assert _sharing(found) == _sharing(expected), "outputs share memory with other tensors than in eager"
    assert found.next_draw == expected.next_draw, "the generator is left in another state"


@dataclass
class Outcome:
    plan: object
    peak_bytes: int
    eager_peak_bytes: int

    @property
    def loops(self):
        """The depth of each `for` in the plan's code."""
        lines = [line for line in self.plan.code.splitlines() if line.lstrip().startswith("for ")]
        return [(len(line) - len(line.lstrip())) // 4 for line in lines]

    @property
    def share(self):
        """Measured, of eager's measured peak."""
        return self.peak_bytes / self.eager_peak_bytes


def check(function, inputs, budget="min", fitted=None, is_unusual=False, **options):
    """`inputs` is a list of tensors, or a function that makes one for a call that writes into them."""
    if not callable(inputs):
        given = inputs

        def inputs():
            return [each.clone() if _is_dense(each) else each for each in given]

    device = inputs()[0].device
    run(function, inputs(), device)  # Libraries take their workspaces once.
    expected = run(function, inputs(), device)
    fitted = fitted or snugfit.fit(function, budget, **options)
    with torch.no_grad():
        plan = fitted.plan(*inputs())
    assert plan.verified or (is_unusual and re.search(_UNUSUAL_REASONS, repr(plan)))
    found = run(fitted, inputs(), device)
    try:
        assert_same(found, expected)
        holds = found.peak_bytes <= plan.peak_bytes or not plan.verified
        assert holds, f"measured {found.peak_bytes}, planned {plan.peak_bytes}"
        assert budget == "min" or plan.peak_bytes <= budget or not plan.verified
    except AssertionError as error:
        error.add_note(f"budget {budget}\n{plan.code}")
        raise
    return Outcome(plan, found.peak_bytes, expected.peak_bytes)


def minimum_of(function, inputs, **options):
    with torch.no_grad(), pytest.raises(snugfit.BudgetError) as refusal:
        snugfit.fit(function, 1, **options)(*inputs)
    return refusal.value.minimum_bytes
