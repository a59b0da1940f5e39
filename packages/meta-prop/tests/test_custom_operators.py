"""What a plugin can say about its own operator: the oracle for its rule, and its cost."""

import pytest
import torch

import snugfit
from snugfit.plugin import Along, Axis, Cost, check_axis_rules, hookimpl


@torch.library.custom_op("snugfit_tests::running_total", mutates_args=())
def running_total(rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return rows.cumsum(1) * scale


running_total.register_fake(lambda rows, scale: torch.empty_like(rows))
OPERATOR = torch.ops.snugfit_tests.running_total.default
ROWS = Axis(5, [Along(0), None], Along(0))


def inputs():
    return torch.randn(5, 5, dtype=torch.float64), torch.randn(5, dtype=torch.float64)


@pytest.fixture
def answer(plugin):
    def answer(hook, value):
        function = hookimpl(specname=hook)(lambda call: value if call.op is OPERATOR else None)
        plugin(type("Plugin", (), {hook: staticmethod(function)})())

    return answer


def test_the_oracle_passes_a_right_rule(answer):
    answer("snugfit_axis_rules", [ROWS])
    assert check_axis_rules(OPERATOR, *inputs()) == [ROWS]


def test_the_oracle_fails_an_operator_with_no_rule():
    with pytest.raises(AssertionError, match=r"No plugin has an axis rule for snugfit_tests\.running_total"):
        check_axis_rules(OPERATOR, *inputs())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (Axis(5, [Along(1), Along(0)], Along(1)), "not close"),
        (Axis(5, [Along(0), Along(0)], Along(0)), "not close"),
        (Axis(5, [Along(0), None], Along(1)), "a piece has shape"),
        (Axis(5, [Along(1), None], Along(1)), "a piece has shape"),
        (Axis(5, [Along(0)], Along(0)), "places for 1 inputs"),
        (Axis(5, [Along(-2), None], Along(0)), "count from 0"),
        (Axis(5, [Along(0), None], None), "an output or a reduction"),
        (Axis(1, [Along(1), Along(0)], Along(1)), "has 5 steps"),
    ],
)
def test_the_oracle_fails_a_wrong_rule(answer, wrong, message):
    answer("snugfit_axis_rules", [ROWS, wrong])
    with pytest.raises(AssertionError, match=f"(?s)axis 1 of.*{message}"):
        check_axis_rules(OPERATOR, *inputs())


@pytest.mark.parametrize("given", [running_total, OPERATOR.overloadpacket, torch.cumsum])
def test_the_oracle_asks_for_an_overload(given):
    with pytest.raises(snugfit.SnugfitError, match=r"torch\.ops\.LIBRARY\.NAME\.default"):
        check_axis_rules(given, *inputs())


def test_a_declared_cost_is_counted_and_verifies_the_plan(answer):
    with pytest.warns(UserWarning, match="workspace of snugfit_tests.running_total"):
        before = snugfit.fit(running_total, "1GiB").plan(*inputs())
    assert not before.verified
    answer("snugfit_cost", Cost(flops=10**12, temporary_bytes=2**20))
    after = snugfit.fit(running_total, "1GiB").plan(*inputs())
    assert after.verified and after.peak_bytes >= before.peak_bytes + 2**20
    assert after.seconds > 100 * before.seconds
    assert snugfit.estimate(running_total, inputs()).flops == 10**12


@pytest.mark.parametrize("trains", [False, True])
def test_an_operator_that_a_rewrite_puts_in_needs_a_cost_too(plugin, answer, trains):
    class Rewrite:
        @hookimpl
        def snugfit_rewrite(self, graph):
            (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
            node.target, node.args = OPERATOR, (node.args[0].args[0], node.args[1])
            return True

    def fitted():
        return snugfit.fit(lambda rows, scale, bias: rows.cumsum(1) * scale + bias, "1GiB", fuse=True)

    plugin(Rewrite())
    given = *inputs(), torch.randn(5, dtype=torch.float64, requires_grad=trains)
    with pytest.warns(UserWarning, match="workspace of snugfit_tests.running_total"):
        fitted()(*given)
    assert not fitted().plan(*given).verified
    answer("snugfit_cost", Cost())
    assert fitted().plan(*given).verified


@pytest.mark.parametrize("cost", [2**20, Cost(temporary_bytes=-1)])
def test_a_cost_that_makes_no_sense_is_refused(answer, cost):
    answer("snugfit_cost", cost)
    with pytest.raises(snugfit.SnugfitError, match=r"snugfit_cost answered .* for snugfit_tests"):
        snugfit.estimate(running_total, inputs())
