"""Ctrl-C at any moment of a call leaves torch, the model and the fitted model as they were."""

import builtins
import gc
import random
import sys
import threading
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import _python_dispatch
from torch.utils.flop_counter import FlopCounterMode

import snugfit
from snugfit.internal.sizes import current_values

# A block that was cut short may fail as it is collected, and Python ignores an interrupt in a finaliser.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Model(nn.Module):
    def __init__(self, has_gap):
        super().__init__()
        self.up, self.down, self.has_gap, self.last = nn.Linear(8, 512), nn.Linear(512, 8), has_gap, None

    def forward(self, x):
        self.last = x = Doubled.apply(x) if self.has_gap else x + 1
        x = x[x.sum(1) > -100] if self.has_gap else x
        return self.down(self.up(x).tanh()).square().mean()


def state():
    private = torch._C
    return {
        "dispatch modes": _python_dispatch._get_current_dispatch_mode_stack(),
        "in a mode": _python_dispatch.is_in_torch_dispatch_mode(),
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "torch function": private._is_torch_function_enabled(),
        "keys": (
            str(private._dispatch_tls_local_include_set()),
            str(private._dispatch_tls_local_exclude_set()),
        ),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        "saved tensor hooks": private._autograd._top_saved_tensors_default_hooks(True),
        "scripts": private._get_graph_executor_optimize(),
        "compiler": torch._dynamo.eval_frame._stance.stance,
        "patches": (nn.Module._call_impl, builtins.print, dict(vars(torch.Tensor))),
        "python": (gc.isenabled(), sys.getprofile(), list(warnings.filters)),
        "streams": ["write" in vars(each) for each in (sys.stdout, sys.stderr)],
        "sizes": current_values(),
    }


class CtrlC:
    """Python handles a signal as a function starts or ends. It lists those moments, and raises at one."""

    def __init__(self, moment=None):
        self._moment, self.moments = moment, {}

    def __call__(self, frame, event, argument):
        frame.f_trace_lines = False
        if event in ("call", "return"):
            user = frame.f_back
            while user and (
                user.f_code.co_filename.endswith("contextlib.py") or user.f_code.co_name in _BLOCKS
            ):
                user = user.f_back
            moment = event, frame.f_code, user and (user.f_code, user.f_lasti)
            self.moments[moment] = None
            if moment == self._moment:
                raise KeyboardInterrupt
        return self

    def during(self, function):
        sys.settrace(self)
        try:
            function()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False


_BLOCKS = ("__enter__", "__exit__")
SETTINGS = {
    "inference": (False, False, nullcontext),
    "training": (False, True, nullcontext),
    "a gap": (True, True, nullcontext),
    "the user's modes": (False, False, lambda: FlopCounterMode(display=False)),
}


def check(name, blocks, others):
    """Interrupts so many moments where a `with` block begins or ends, and so many others."""
    has_gap, trains, outer = SETTINGS[name]
    torch.manual_seed(0)
    model, x = Model(has_gap), torch.randn(509, 8)
    warnings.simplefilter("ignore", UserWarning)
    with torch.set_grad_enabled(trains), outer():
        expected = model(x)
        snugfit.fit(model, "1MiB")(x)
        (listing := CtrlC()).during(lambda: snugfit.fit(model, "1MiB")(x))
        edges = [each for each in listing.moments if each[1].co_name in _BLOCKS]
        pick, before, interrupted = random.Random(0).sample, state(), 0
        for moment in (*pick(edges, min(blocks, len(edges))), *pick([*listing.moments], others)):
            fitted = snugfit.fit(model, "1MiB")
            interrupted += CtrlC(moment).during(lambda fitted=fitted: fitted(x))
            assert state() == before, str(moment)
            assert model.last.sum().isfinite().item(), str(moment)
            assert_close(model(x), expected)
            if interrupted % 8 == 0:  # From another thread, which would wait for a lock that was left.
                again = threading.Thread(target=fitted, args=[x[:3]], daemon=True)
                again.start(), again.join(60)
                assert not again.is_alive(), str(moment)
                with snugfit.watch("1MiB"):
                    assert_close(fitted(x), expected)
    assert interrupted > (min(blocks, len(edges)) + others) // 2


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x != "training")) for x in SETTINGS],
)
def test_a_sample_of_moments(name):
    check(name, 6, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_every_edge_of_a_block(name):
    check(name, 10_000, 100)


@torch.no_grad()
@pytest.mark.slow
def test_a_call_in_a_range_leaves_no_sizes_behind():
    fitted, x = snugfit.fit(Model(False), "1MiB"), torch.randn(509, 8)
    lengths = iter(range(500, 300, -1))  # One that came again would get a plan of its own.

    def call():
        fitted(x[: next(lengths)])

    call(), call(), call()
    (listing := CtrlC()).during(call)
    edges = [
        each for each in listing.moments if (each[0], each[1].co_qualname) == ("call", "_InScope.__exit__")
    ]
    left = [current_values() for moment in edges if CtrlC(moment).during(call)]
    assert len(left) > 2 and set(map(repr, left)) == {"None"}


def test_a_call_inside_a_handler_of_ctrl_c_is_not_taken_for_interrupted():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with torch.no_grad(), pytest.raises(snugfit.BudgetError):
            snugfit.fit(Model(False), 10)(torch.randn(509, 8))
