"""A rewrite may change a tensor's strides. Nothing that depends on them may change with it."""

import pytest
import torch
import torch.nn.functional as F

import snugfit

from .checks import check

PRODUCERS = {
    "attention": lambda x: (x @ x.mT).softmax(-1) @ x,
    "after attention": lambda x: ((x @ x.mT).softmax(-1) @ x).sin(),
    "einsum": lambda x: torch.einsum("bhik,bhkj->bhji", x @ x.mT, x).mT,
    "group norm": lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
    "slice": lambda x: torch.cat([x, x, x], 2).sin()[:, :, 3:16],
}


def _written_through_a_reshape(y):
    y.reshape(-1)[::3] = 0.5
    return y


def _written_through_a_transposed_reshape(y):
    y.transpose(1, 2).flatten(2).mul_(2)
    return y


def _written_after_a_reshape(y):
    flat, merged = y.flatten(0, 1), y.transpose(1, 2).flatten(2)
    y[0] += 1
    return flat.cos(), merged.cos()


OBSERVERS = {
    "written through a reshape": _written_through_a_reshape,
    "written through a transposed reshape": _written_through_a_transposed_reshape,
    "written after a reshape": _written_after_a_reshape,
    "outputs that share memory": lambda y: (y, y[1], y.reshape(-1)),
    "outputs that may not": lambda y: (y, y.transpose(1, 2).flatten(2)),
    "complex view": lambda y: torch.view_as_complex(y.contiguous().unflatten(-1, (-1, 2))).abs(),
    "random draws": lambda y: F.dropout(y, 0.5),
}


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_strides_that_can_be_observed_are_kept(producer, observer, device):
    def function(x):
        return OBSERVERS[observer](PRODUCERS[producer](x))

    torch.manual_seed(0)
    check(function, [torch.randn(2, 3, 13, 4, dtype=torch.float64, device=device)], 1 << 32, fuse=True)


def test_a_result_can_be_given_a_gradient_in_place(device):
    """As a frozen model's features are. The plan returns a view, which it takes with gradients off."""
    x, w = torch.randn(3, 5, 7, device=device), torch.ones((), device=device, requires_grad=True)
    y = snugfit.fit(lambda x: x.mT.reshape(3, -1), "1GiB", fuse=True)(x)
    y.mul_(w).sum().backward()
    torch.testing.assert_close(w.grad, x.sum())


LAZY_VIEWS = {
    "a dead conjugate is not overwritten": lambda z: torch.view_as_real((z * z).conj() + 1),
    "nor is its imaginary part": lambda z: (z * z).conj().imag.flatten()[:, None].exp(),
    "a kernel copies one": lambda z: ((y := z[:, None] * z) * y.conj()).abs().sum(1),
    "an operator returns one": lambda z: (
        torch.fft.ihfft(z.real[:, None] * z.imag).resolve_conj().view(torch.float64)
    ),
    "an input is one": lambda z: torch.view_as_real(z.resolve_conj()[:, None] * z).sum(1),
    "a write into one": lambda z: (z * z).conj().add_(1j),
    "an in-place form that is missing": lambda z: (z * z).nan_to_num(1.0, 2.0, -2.0),
}


@pytest.mark.parametrize("name", LAZY_VIEWS)
def test_conjugate_and_negative_views(name, device):
    z = torch.randn(23, 16, dtype=torch.complex128, device=device)
    fitted = snugfit.fit(LAZY_VIEWS[name], "min", fuse=True)
    for given in (z, z.conj()):
        outcome = check(LAZY_VIEWS[name], lambda given=given: [given], fitted=fitted)
        assert outcome.eager_peak_bytes <= outcome.plan.eager_peak_bytes


def test_the_plan_says_when_overlapping_inputs_keep_it_from_running():
    def model(x, y):
        x.add_(1)
        return (x @ y.T).tanh().sum(1)

    x, fitted = torch.randn(701, 8), snugfit.fit(model, "256KiB")
    with torch.no_grad():
        assert fitted.plan(x, x.clone()).verified
        with pytest.warns(UserWarning, match="shares memory"):
            assert not fitted.plan(x, x[:]).verified


def test_an_overlapping_input_that_nothing_reads_is_no_obstacle():
    x = torch.randn(701, 8)
    with torch.no_grad(), snugfit.watch("256KiB"):
        snugfit.fit(lambda x, unread: (x.add_(1) @ x.T).tanh().sum(1), "256KiB")(x, x[:])
