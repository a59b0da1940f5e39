"""Makes small plans take generated kernels, and judges their results."""

import re
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

import snugfit
from snugfit_autochunk._fuse import grouping
from snugfit_autochunk._generate import design, kernel
from snugfit_autochunk._plan import fusing
from snugfit_autochunk._rewrite import channels_last, norms

from .checks import _is_dense, _strides


def prefer_kernels(patch):
    patch(fusing, "_LEAST_SECONDS", 0)
    patch(grouping, "_LEAST_SAVED_SECONDS", 0)
    patch(design, "seconds_of", lambda *_: 1e-9)
    patch(channels_last, "_SMALLEST_BYTES", 0)
    patch(norms, "_LEAST_FUSED_BYTES", 0)


def prepare_interpreter():
    """The interpreter has neither CUDA's library of functions nor its instructions, so NumPy stands in."""
    import numpy
    import triton.language as tl
    from scipy import special
    from triton.runtime.interpreter import GridExecutor, ReduceOps, TensorHandle

    from snugfit_autochunk._generate import triton_parts

    def like(function):
        return lambda x: tl.tensor(
            TensorHandle(function(x.handle.data).astype("float32"), x.handle.dtype), x.type
        )

    functions = {
        name: getattr(numpy, name) for name in ["exp", "log", "log1p", "expm1", "sin", "cos", "tanh"]
    }
    functions |= {"erf": special.erf, "rsqrt": lambda x: x**-0.5}
    triton_parts.libdevice = SimpleNamespace(**{name: like(each) for name, each in functions.items()})
    triton_parts.rough_logistic = like(special.expit)
    # Its copies of the arguments would outlive the call, and it sums one by one, a card in trees.
    GridExecutor._init_args_hst, GridExecutor._restore_args_dev = lambda _, *given: given, lambda *_: None
    ReduceOps.sum = lambda self, x: self.to_tensor(
        x.handle.data.sum(self.axis, "float64", keepdims=self.keep_dims).astype(x.handle.data.dtype), x.dtype
    )
    for module in (fusing, kernel, channels_last, norms):
        module.uses_triton = lambda device_type: True
    prefer_kernels(setattr)
    torch.set_num_threads(1)


def half_of(device):
    """The interpreter has no bfloat16 arithmetic."""
    return torch.float16 if device == "cpu" else torch.bfloat16


def kernels_in(code):
    return re.findall(r"\bfused_\w+__(?=\()", code)


def operators_in(code):
    """Those that are left, and compute."""
    names = re.findall(r"\b(?:aten|snugfit)\.(\w+)", code)
    return {name.rstrip("_") for name in names} - {"empty_strided", "full", "slice", "alias"}


def _results(function, inputs):
    """With the gradients of those inputs that require one, and the measured peak."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    leaves = [x for x in inputs if x.requires_grad]
    with snugfit.watch(device=inputs[0].device) as usage:
        results = tree_leaves(function(*inputs))
        if leaves:
            results[0].backward()
    return [*(x.detach() for x in results), *(x.grad for x in leaves)], usage.peak_bytes


def _error(found, exact):
    return (found.double() - exact)[exact.isfinite()].norm().item()


def check_rounding(function, inputs, fitted):
    """Against float64, its error is at most twice eager's plus one rounding. Returns the plan."""
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    (exact, _), (eager, _) = _results(function, wide), _results(function, inputs)
    plan, (found, peak) = fitted.plan(*inputs), _results(fitted, inputs)
    try:
        for ours, theirs, truth in zip(found, eager, exact, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert not _is_dense(theirs) or _strides(ours) == _strides(theirs)
            if not ours.is_floating_point():
                assert torch.equal(ours, theirs)
                continue
            unusual = ~truth.isfinite()
            torch.testing.assert_close(ours[unusual], theirs[unusual], equal_nan=True)
            # The error of a few numbers is a matter of luck.
            eps = torch.finfo(ours.dtype).eps if ours.numel() > 8 else 8 * torch.finfo(inputs[0].dtype).eps
            rounding = eps * truth[~unusual].norm().item()
            errors = _error(ours, truth), _error(theirs, truth), rounding
            assert errors[0] <= 2 * errors[1] + rounding, errors
        assert peak <= plan.peak_bytes, f"measured {peak}, planned {plan.peak_bytes}"
    except AssertionError as error:
        error.add_note(plan.code)
        raise
    return plan
