"""What happens between a planned forward pass and the end of its backward pass: unseen writes, and Ctrl-C."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit
from snugfit_autochunk._run import checksums
from snugfit_autochunk._run.checksums import Checksums


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 256), nn.Linear(256, 4)
        self.register_buffer("shift", torch.randn(256))
        self.register_buffer("unread", torch.zeros(3))

    def forward(self, x):
        return self.down((self.up(x) + self.shift).tanh()).sigmoid()


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model = Net()
    return model, snugfit.fit(model, "1MiB")


WRITES = {
    "an optimizer's step": ("up.bias", lambda model, x, y: model.up.bias.data.add_(1e-3)),
    "new data": ("up.bias", lambda model, x, y: setattr(model.up.bias, "data", model.up.bias.data + 1)),
    "one element": ("up.weight", lambda model, x, y: model.up.weight.data[100, 3].add_(1e-6)),
    "a moving average": ("shift", lambda model, x, y: model.shift.data.lerp_(torch.ones(256), 0.01)),
    "a NumPy view": ("'x'", lambda model, x, y: x.numpy().__imul__(-1)),
    "a shuffle": ("'x'", lambda model, x, y: x.data.copy_(x.roll(1, 0))),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_no_version_counts_is_named(name, fitted):
    (model, planned), x, (culprit, write) = fitted, torch.randn(2000, 8), WRITES[name]
    write(model, x, y := planned(x))
    with pytest.raises(RuntimeError, match=rf"{culprit}.*\.data"):
        y.sum().backward()


def test_a_write_that_changes_nothing_which_is_read_is_allowed(fitted):
    (model, planned), x = fitted, torch.randn(2000, 8)
    y, expected = planned(x), torch.autograd.grad(model(x).sum(), model.up.weight)
    model.unread.data.add_(1)
    model.up.weight.data.clamp_(-100, 100)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), model.up.weight), expected, rtol=1e-4, atol=1e-4)


def test_a_write_before_a_second_backward_pass_is_refused(fitted):
    model, planned = fitted
    loss = planned(torch.randn(2000, 8)).sum()
    loss.backward(retain_graph=True)
    model.down.bias.data.add_(1)
    with pytest.raises(RuntimeError, match=r"down\.bias"):
        loss.backward()


def test_a_write_into_a_result_that_the_backward_pass_reads_is_refused(device):
    w = torch.randn(7, device=device, requires_grad=True)
    y = snugfit.fit(lambda x: (x * w).exp(), "1GiB", fuse=True)(torch.randn(5, 7, device=device))
    y.data.clamp_(max=1)
    with pytest.raises(RuntimeError, match="A result"):
        y.sum().backward()


def test_a_weight_that_a_plan_has_already_used_for_its_gradients_is_checked_too(device):
    """Eager reads it in the backward pass, which this plan has done during the forward call."""
    x, w = (torch.randn(7, 7, device=device, requires_grad=True) for _ in "xw")
    loss = snugfit.fit(lambda x: (x @ w).sin().sum(), "1GiB", fuse=True)(x)
    w.data.add_(1)
    with pytest.raises(RuntimeError, match="'w'"):
        loss.backward()


def test_a_busy_device_is_waited_for_only_when_the_backward_pass_is_queued(fitted, monkeypatch):
    (model, planned), order, read = fitted, [], checksums._Sums.read
    monkeypatch.setattr(checksums._Sums, "is_ready", lambda _: False)
    monkeypatch.setattr(checksums._Sums, "read", lambda sums: order.append("waited") or read(sums))
    loss = planned(torch.randn(2000, 8)).sum()
    model.up.bias.data.add_(1)
    hook = model.up.weight.register_hook(lambda _: order.append("gradient"))
    with hook, pytest.raises(RuntimeError, match=r"up\.bias"):
        loss.backward()
    assert order[0] == "gradient"


VIEWS = {
    "dense": lambda base: base,
    "transposed": lambda base: base.T,
    "not aligned": lambda base: base.flatten()[1:-2],
    "with gaps": lambda base: base[1:, 2:-2:2],
    "a column": lambda base: base[:, 3],
    "repeated": lambda base: base[2].expand(5, -1),
    "a number": lambda base: base[2, 3],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex128, torch.int8], ids=str)
@pytest.mark.parametrize("name", VIEWS)
def test_a_checksum_covers_a_tensors_elements_and_no_others(name, dtype, device):
    torch.manual_seed(0)
    base = torch.randint(1, 100, (67, 124), device=device).to(dtype)
    inside = VIEWS[name](torch.arange(base.numel()).view(base.shape)).unique()

    def is_seen(write):
        before, original = Checksums({0: VIEWS[name](base)}), base.clone()
        write(base.view(-1))
        changed = before.compare([0])[1]()
        base.copy_(original)
        return changed == [0]

    outside = torch.ones(base.numel(), dtype=torch.bool).index_fill_(0, inside, False).to(device)
    assert not is_seen(lambda flat: flat.masked_fill_(outside, 0))
    assert all(is_seen(lambda flat, at=at: flat[at].add_(1)) for at in inside[[0, len(inside) // 2, -1]])
    assert is_seen(lambda flat: flat.neg_())
    assert len(inside) == 1 or is_seen(lambda flat: flat.__setitem__(inside, flat[inside.roll(1)]))


def _state():
    return (
        torch.is_grad_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
        torch.backends.cuda.flash_sdp_enabled(),
        torch._C._dispatch_tls_local_exclude_set(),
        torch._C._is_torch_function_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )


def _is_interrupted(function, moment):
    """Python handles a signal on entering a function, and after a call has returned."""
    events = itertools.count()

    def ctrl_c(frame, event, argument):
        if event != "c_call" and frame.f_code is not _is_interrupted.__code__ and next(events) == moment:
            raise KeyboardInterrupt

    sys.setprofile(ctrl_c)
    try:
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt  # A prompt keeps the last one, and so all that its frames hold.
    finally:
        sys.setprofile(None)
    return None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_ctrl_c_in_either_pass_leaves_torch_as_it_was(every):
    w, x = torch.randn(7, requires_grad=True), torch.randn(5, 7)
    fitted = snugfit.fit(lambda x: F.dropout(x * w, 0.5).sin(), "1GiB", fuse=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        loss = fitted(x).sum()
    loss.backward(retain_graph=True)  # Each later one starts over, and rewinds the generator.
    runner = loss.grad_fn.next_functions[0][0].call._runner
    passes = {"forward": lambda: runner.forward([x, w]), "backward": lambda: loss.backward(retain_graph=True)}
    for name, function in passes.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
            for moment in itertools.count(0, every):
                before, generator = _state(), torch.get_rng_state()
                interrupt = _is_interrupted(function, moment)
                assert _state() == before, f"{name}, {moment}"
                assert name == "forward" or torch.equal(torch.get_rng_state(), generator), moment
                if interrupt is None and moment > 100:
                    break
