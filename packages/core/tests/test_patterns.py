"""The matcher, through the hooks that a third party has."""

import pytest
import torch

import snugfit
from snugfit.plugin import Derivative, OneOf, Op, Rewrite, Steps, hookimpl

aten = torch.ops.aten
SINE = Op([aten.sin.default], ["x"], "sine")
X, Y = torch.randn(2, 5, 7, dtype=torch.float64)


@pytest.fixture
def matched(plugin):
    """The bindings of each match that `replace` is asked about, with a node as its operator's name."""

    def run(pattern, function, names, replace=lambda match: None):
        found = []

        def shown(value):
            return (
                list(map(shown, value)) if isinstance(value, list) else str(getattr(value, "target", value))
            )

        def note(match):
            found.append(
                " ".join(map(str, (shown(match[name]) for name in names.split()))).replace("aten.", "")
            )
            return replace(match)

        plugin(type("Plugin", (), {"snugfit_patterns": hookimpl(lambda self: [Rewrite(pattern, note)])})())
        with torch.no_grad():
            result = snugfit.fit(function, "1MiB", fuse=True)(X.clone(), Y.clone())
        torch.testing.assert_close(result, function(X.clone(), Y.clone()))
        return found

    return run


def written_between(x, y):
    sine = x.sin()
    x.mul_(2)
    return sine + y


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: x.sin() + y, ["x y"]),
        (lambda x, y: x + y.sin(), ["y x"]),
        (lambda x, y: x.sin() + 2, ["x 2"]),
        (lambda x, y: x.sin().add(y, alpha=2), []),
        (lambda x, y: (sine := x.sin()) + y * sine, []),
        (written_between, []),
    ],
    ids=["plain", "commuted", "a number", "an argument that is not the default", "another reader", "a write"],
)
def test_what_matches(matched, function, expected):
    assert matched(Op([aten.add.Tensor], [SINE, "other"]), function, "x other") == expected


def test_a_name_twice_is_one_thing(matched):
    pattern = Op([aten.sub.Tensor], [SINE, "x"])
    assert matched(pattern, lambda x, y: (x.sin() - y) * (y.sin() - y), "x") == ["y"]


def test_steps_are_tried_from_the_longest_and_alternatives_in_order(matched):
    steps = Steps(OneOf([SINE, "x"]), [aten.neg.default, aten.exp.default], "steps", most=2)
    found = matched(Op([aten.tanh.default], [steps]), lambda x, y: x.sin().exp().neg().tanh(), "sine steps")
    both = "['exp.default', 'neg.default']"
    assert found == [f"sin.default {both}", f"None {both}", "None ['neg.default']", "None []"]


def test_the_first_replacement_ends_the_search(matched):
    steps = Steps("x", [aten.neg.default], "steps")
    pattern, replace = Op([aten.abs.default], [steps]), lambda match: match(aten.abs.default, match["x"])
    assert matched(pattern, lambda x, y: x.neg().neg().abs(), "x", replace) == ["x"]


def test_a_replacement_of_another_shape_is_an_error(matched):
    with pytest.raises(snugfit.SnugfitError, match=r"rewrite of aten.sin.default .* gives \(\(\), "):
        matched(SINE, lambda x, y: x.sin(), "", lambda match: match(aten.sum.default, match["x"]))


@torch.library.custom_op("patterns_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore:The budget is unverified")
@pytest.mark.parametrize(("is_right", "is_listed"), [(True, True), (True, False), (False, True)])
def test_a_kernel_with_no_autograd_is_trained_through_its_derivative(plugin, is_right, is_listed):
    op = torch.ops.patterns_test.cube.default

    def backward(emit, named, saved, cotangents, wanted):
        slope = emit(aten.mul.Tensor, emit(aten.square.default, named["x"]), 3)
        gradient = emit(aten.mul.Tensor, cotangents[0], slope) if is_right else emit(aten.sum.default, slope)
        return [gradient] if is_listed else gradient

    class Plugin:
        @hookimpl
        def snugfit_patterns(self):
            return [Rewrite(Op([aten.pow.Tensor_Scalar], ["x", 3]), lambda match: match(op, match["x"]))]

        @hookimpl
        def snugfit_derivative(self, call):
            return Derivative(backward) if call.op is op else None

    plugin(Plugin())
    x, fitted = X.clone().requires_grad_(), snugfit.fit(lambda x: x.pow(3).sin().sum(), "1MiB", fuse=True)
    if not is_right:
        with pytest.raises(
            snugfit.SnugfitError, match=r"derivative of patterns_test\.cube\.default must give"
        ):
            fitted(x)
        return
    assert "cube" in fitted.plan(x).code
    torch.testing.assert_close(torch.autograd.grad(fitted(x), x)[0], 3 * X**2 * (X**3).cos())
