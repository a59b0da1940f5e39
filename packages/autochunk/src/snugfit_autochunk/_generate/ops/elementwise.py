"""Element-wise operators. Each computes in float32 and rounds its result, as torch's own kernel does."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit_autochunk._generate.indices import Index, NotFusibleError
from snugfit_autochunk._generate.lazy import Lazy, Mask, as_lazy, choice, combined, formula
from snugfit_autochunk._generate.rules import RuleSite, Write, ours, rule
from snugfit_autochunk._generate.values import WIDE, Formula, Rounded, Value

# By operator: the formula, and roughly its instructions. `EXACT` says that the result stays in float32.
# Rounding to half precision hides the error of the card's own exponential and reciprocal.
_FORMULAS = {
    "neg.default": ("{} * -1.0", 1),
    "abs.default": ("tl.abs({})", 1),
    "square.default": ("{0} * {0}", 1),
    "relu.default": ("tl.where({0} < 0, 0.0, {0})", 2),
    "leaky_relu.default": ("tl.where({0} > 0, {0}, {0} * {1})", 3),
    "leaky_relu_backward.default": ("tl.where({1} > 0, {0}, {0} * {2})", 3),
    "threshold_backward.default": ("tl.where({1} <= {2}, 0.0, {0})", 2),
    "maximum.default clamp_min.default": ("larger({}, {})", 1),
    "minimum.default clamp_max.default": ("smaller({}, {})", 1),
    "reciprocal.default": ("quotient(1.0, {}, EXACT)", 6),
    "sqrt.default": ("tl.sqrt_rn({})", 8),
    "rsqrt.default": ("libdevice.rsqrt({})", 4),
    "exp.default": ("exponential({}, EXACT)", 6),
    "tanh_backward.default": ("{0} * tl.fma(-{1}, {1}, 1.0)", 2),
    **{f"{name}.default": (f"libdevice.{name}({{}})", 20) for name in ("tanh", "erf", "sin", "cos")},
    **{f"{name}.default": (f"libdevice.{name}({{}})", 20) for name in ("log", "log1p", "expm1")},
}
# No model relies on these to round away a small term, as one may with a sum.
_GATES = {
    "mul.Tensor mul.Scalar": ("{} * {}", 1),
    "sigmoid.default": ("logistic({}, EXACT)", 6),
    "silu.default": ("silu({}, EXACT)", 7),
    "sigmoid_backward.default": ("{0} * (1 - {1}) * {1}", 3),
    "silu_backward.default": ("{} * silu_slope({}, EXACT)", 10),
}
_POWERS = {
    1: "{}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
    0.5: "tl.sqrt_rn({})",
    -0.5: "libdevice.rsqrt({})",
    -1: "quotient(1.0, {}, EXACT)",
    -2: "quotient(1.0, {0} * {0}, EXACT)",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LOGIC = {
    "logical_not.default bitwise_not.default": "{} == 0",
    "logical_and.default bitwise_and.Tensor __and__.Tensor": "{} & {}",
    "logical_or.default bitwise_or.Tensor __or__.Tensor": "{} | {}",
}


def _promoted(site: RuleSite, *operands: Any) -> list[Any]:
    """Torch casts each tensor to the result's dtype first, and a number to float32."""
    if not site.dtype.is_floating_point:
        raise NotFusibleError
    return [each.to(site.dtype) if isinstance(each, Lazy) else each for each in operands]


def applied(text: str, instructions: int, site: RuleSite, *operands: Any) -> Lazy:
    text = text.replace("EXACT", str(site.dtype == WIDE))
    return formula(text, *_promoted(site, *operands), instructions=instructions)


def _gate(text: str, instructions: int, site: RuleSite, *operands: Any) -> Lazy:
    """Beside a product, whose sums differ from torch's anyway, it takes its operands unrounded."""

    def unrounded(source: Lazy) -> Lazy:
        def make(index: Index, mask: Mask) -> Value:
            value = source.at(index, mask)
            return value.args[0] if isinstance(value, Rounded) and site.space.has_products else value.to(WIDE)

        return replace(source, dtype=WIDE, make=make, reduced=None)

    wide = (unrounded(each) if isinstance(each, Lazy) else each for each in _promoted(site, *operands))
    return formula(text.replace("EXACT", str(site.dtype == WIDE)), *wide, instructions=instructions)


def _compared(sign: str, site: RuleSite, left: Lazy, right: Lazy | float) -> Lazy:
    if not left.dtype.is_floating_point or (isinstance(right, Lazy) and right.dtype != left.dtype):
        raise NotFusibleError
    return formula(f"{{}} {sign} {{}}", left, as_lazy(right).to(left.dtype), dtype=torch.bool)


def _logical(text: str, site: RuleSite, *operands: Lazy) -> Lazy:
    if site.dtype != torch.bool:
        raise NotFusibleError
    truths = [each.to(torch.bool) for each in operands]
    return combined(lambda *args: Formula(torch.bool, args, text), torch.bool, truths)


for _names, (_text, _instructions) in _FORMULAS.items():
    rule(_names)(partial(applied, _text, _instructions))
for _names, (_text, _instructions) in _GATES.items():
    rule(_names)(partial(_gate, _text, _instructions))
for _name, _sign in _COMPARISONS.items():
    rule(f"{_name}.Tensor {_name}.Scalar")(partial(_compared, _sign))
for _names, _text in _LOGIC.items():
    rule(_names)(partial(_logical, _text))


@rule("add.Tensor add.Scalar")
def _add(site: RuleSite, left: Any, right: Any, alpha: float) -> Lazy:
    if alpha == 1:
        return applied("{} + {}", 1, site, left, right)
    return applied("tl.fma({1}, {2}, {0})", 1, site, left, right, alpha)


@rule("sub.Tensor sub.Scalar")
def _subtract(site: RuleSite, left: Any, right: Any, alpha: float) -> Lazy:
    return applied("{} - {}", 1, site, left, right) if alpha == 1 else _add(site, left, right, -alpha)


@rule("rsub.Scalar")
def _subtract_from(site: RuleSite, left: Lazy, right: float, alpha: float) -> Lazy:
    return _subtract(site, right, left, alpha)


@rule("div.Tensor div.Scalar")
def _divide(site: RuleSite, left: Lazy, right: Lazy | float) -> Lazy:
    if isinstance(right, Lazy) or not right:
        return applied("quotient({}, {}, EXACT)", 8, site, left, right)
    return applied("{} * {}", 1, site, left, 1 / right)


@rule("addcmul.default")
def _add_product(site: RuleSite, total: Lazy, left: Lazy, right: Lazy, value: float) -> Lazy:
    return applied("tl.fma({1} * {2}, {3}, {0})", 2, site, total, left, right, value)


@rule("pow.Tensor_Scalar")
def _power(site: RuleSite, base: Lazy, exponent: float) -> Lazy:
    if exponent not in _POWERS:
        raise NotFusibleError
    return applied(_POWERS[exponent], 4, site, base)


@rule("gelu.default")
def _gelu(site: RuleSite, source: Lazy, approximate: str) -> Lazy:
    return applied(f"gelu({{}}, {approximate == 'tanh'})", 25, site, source)


@rule("gelu_backward.default")
def _gelu_gradient(site: RuleSite, gradient: Lazy, source: Lazy, approximate: str) -> Lazy:
    return applied(f"{{}} * gelu_slope({{}}, {approximate == 'tanh'})", 35, site, gradient, source)


@rule("clamp.default hardtanh.default")
def _clamp(site: RuleSite, source: Lazy, low: float | None, high: float | None) -> Lazy:
    source = source if low is None else applied("larger({}, {})", 1, site, source, low)
    return source if high is None else applied("smaller({}, {})", 1, site, source, high)


@rule("where.self where.ScalarSelf where.ScalarOther")
def _where(site: RuleSite, condition: Lazy, chosen: Lazy | float, other: Lazy | float) -> Lazy:
    return choice(condition, *_promoted(site, chosen, other))


@rule("masked_fill.Scalar")
def _fill(site: RuleSite, source: Lazy, condition: Lazy, value: float) -> Lazy:
    return _where(site, condition, value, source)


@rule("clone.default contiguous.default _to_copy.default", ours.dense_copy.default)
def _copy(site: RuleSite, source: Lazy, *options: Any) -> Lazy:
    return replace(source.to(site.dtype), reduced=None)


@rule("copy_.default")
def _write(site: RuleSite, target: Lazy, source: Lazy, non_blocking: bool) -> Write:
    if len(source.shape) > len(target.shape):
        raise NotFusibleError
    return Write(target, source.to(site.dtype).broadcast(target.shape))


@rule("add_.Tensor")
def _add_into(site: RuleSite, target: Lazy, source: Lazy | float, alpha: float) -> Write:
    wider = torch.promote_types(site.dtype, source.dtype) if isinstance(source, Lazy) else site.dtype
    return Write(target, _add(site._replace(dtype=wider), target, source, alpha).to(site.dtype))
