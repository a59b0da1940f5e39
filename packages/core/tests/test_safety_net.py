"""Where snugfit itself fails before anything has run, the plain model runs."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import snugfit
from snugfit._errors import SnugfitWarning
from snugfit._run import net
from snugfit.plugin import hookimpl

HOOKS = ("snugfit_capture", "snugfit_analyse", "snugfit_fit_graph")


@pytest.fixture
def failing(plugin):
    """Makes a hook raise, and returns the list of its failures."""

    def register(hook, error=KeyError):
        failures = []

        def fail(self):
            failures.append(error("lost"))
            raise failures[-1]

        plugin(type("Faulty", (), {hook: hookimpl(fail)})())
        return failures

    return register


@pytest.fixture
def with_net(monkeypatch):
    monkeypatch.setattr(net, "CAUGHT", (Exception,))


@pytest.mark.parametrize("hook", HOOKS)
def test_the_model_runs_once_a_call_with_one_warning(wide, failing, with_net, hook):
    failures, calls = failing(hook), []
    wide.register_forward_hook(lambda *_: calls.append(1))
    fitted, inputs = snugfit.fit(wide, "1MiB"), [torch.randn(rows, 8) for rows in (1009, 1009, 1201)]
    with pytest.warns(SnugfitWarning, match="runs as it is, with no budget.*KeyError: 'lost'") as caught:
        results = list(map(fitted, inputs))
    assert len(caught) == 1 and caught[0].filename == __file__
    # The repeated call is not tried again. The second size is planned with symbols, and then without.
    assert len(calls) == 3 and len(failures) == 2 + (hook == "snugfit_fit_graph")
    assert_close(results, list(map(wide, inputs)))
    assert_close(*(torch.autograd.grad(y.sum(), wide.up.weight) for y in (results[0], wide(inputs[0]))))


def test_a_part_between_gaps_runs_as_it_is(wide, failing, with_net):
    def model(x):
        return wide(x[x[:, 0] > 0])

    failing("snugfit_fit_graph")
    x = torch.randn(2003, 8)
    with torch.no_grad(), pytest.warns(SnugfitWarning) as caught:
        assert_close(snugfit.fit(model, "1MiB")(x), model(x))
    assert sum("no budget" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("hook", HOOKS)
def test_a_method_runs_too(wide, failing, with_net, hook):
    failing(hook)
    wide.__class__ = type("Coder", (type(wide),), {"encode": lambda self, x: self.up(x).tanh().sum(1)})
    x = torch.randn(1009, 8)
    with torch.no_grad(), pytest.warns(SnugfitWarning, match="no budget"):
        assert_close(snugfit.fit(wide, "1MiB").encode(x), wide.encode(x))


def test_a_refusal_and_the_models_own_error_are_still_raised(wide, with_net):
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "snugfit failed")
        warnings.filterwarnings("ignore", "The budget is unverified")
        with pytest.raises(snugfit.BudgetError):
            snugfit.fit(wide, 100)(torch.randn(1009, 8))
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            snugfit.fit(wide, "1MiB")(torch.randn(1009, 7))


def test_as_an_error_the_warning_carries_the_traceback(wide, failing, with_net):
    failures = failing("snugfit_analyse")
    with warnings.catch_warnings(action="error"), pytest.raises(SnugfitWarning) as caught:
        snugfit.fit(wide, "1MiB")(torch.randn(1009, 8))
    assert caught.value.__context__ is failures[0]


def test_the_tests_run_without_it(wide, failing):
    failing("snugfit_analyse")
    with pytest.raises(KeyError):
        snugfit.fit(wide, "1MiB")(torch.randn(1009, 8))
