"""Groups of operators that several tables are keyed by."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch

import snugfit_kernels
from snugfit.internal.operators import operators

F = TypeVar("F", bound=Callable[..., Any])

assert snugfit_kernels.attention is not None  # Importing it defines our operators.
CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def entry(table: dict[Any, Any], keys: str | Iterable[Any]) -> Callable[[F], F]:
    """A decorator that files a function in `table` under each of the operators."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(operators(keys) if isinstance(keys, str) else keys, function))
        return function

    return register


# Element by element, though torch does not tag them so.
_ALSO_POINTWISE = set(
    operators(
        "_to_copy clone contiguous detach copy.default fill dropout where masked_fill rsub floor_divide "
        "true_divide divide multiply subtract negative absolute clip square relu6 gelu silu mish elu "
        "hardswish hardsigmoid hardtanh leaky_relu softplus log_sigmoid threshold zeros_like ones_like "
        "full_like empty_like isfinite isclose nan_to_num __and__ __or__ __xor__ max.other min.other "
        "selu celu special_expit special_erf fmax fmin lerp logaddexp "
        "elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward "
        "mish_backward softplus_backward softshrink_backward hardshrink_backward softshrink hardshrink "
        "_prelu_kernel_backward"
    )
) - set(operators("where.default"))


@cache
def is_pointwise(op: Any) -> bool:
    """torch leaves the tag off some in-place forms, such as `abs_` and `gelu_`."""
    pure = getattr(torch.ops.aten, op.overloadpacket.__name__.removesuffix("_"), None)
    tags = getattr(pure, op._overloadname, op).tags if op.namespace == "aten" else ()
    return op in _ALSO_POINTWISE or torch.Tag.pointwise in (*op.tags, *tags)


LINEAR_LAYERS = torch.ops.aten.linear.default, torch.ops.snugfit.padded_linear.default
MATRIX_PRODUCTS = {*operators("mm bmm addmm baddbmm matmul.default"), *LINEAR_LAYERS}
REDUCTIONS = set(
    operators(
        "sum nansum mean prod amax amin any all argmax argmin var.correction std.correction "
        "var_mean.correction std_mean.correction linalg_vector_norm max.default min.default max.dim min.dim "
        "count_nonzero aminmax"
    )
)
