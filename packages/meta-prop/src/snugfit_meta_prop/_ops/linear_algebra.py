"""Factorisations and solvers. Each matrix of a batch stands alone, as does each right-hand side.

Those that return eigenvectors or singular vectors have no rule: a library may choose its algorithm by the
size of the batch, and with it their signs.
"""

import math
from collections.abc import Iterator

from snugfit.plugin import Along, Axis, OpCall, TensorMetadata
from snugfit_meta_prop._tables.axes import broadcast, first_input, places, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Outputs, perhaps
from snugfit_meta_prop._tables.operators import entry


@rule("linalg_cholesky_ex.default linalg_inv_ex.default linalg_lu_factor_ex.default cholesky_inverse.default")
@rule("linalg_det.default linalg_slogdet.default logdet.default _linalg_det.default _linalg_slogdet.default")
@rule("linalg_eigvalsh.default linalg_svdvals.default")
def _batch_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(call.inputs[0].ndim - 2))


@rule("linalg_solve_ex.default")
def _solve_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Its error codes have the matrices' batch. Sides that broadcast might pass for vectors in a piece."""
    matrices, sides = call.inputs
    if sides.shape == matrices.shape[:-1] or (sides.ndim, sides.shape[:-2]) == (
        matrices.ndim,
        matrices.shape[:-2],
    ):
        for dim, size in enumerate(matrices.shape[:-2]):
            yield Axis(size, [Along(dim), Along(dim)], Along(dim))


@rule("linalg_solve_triangular.default cholesky_solve.default")
def _substitution_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    for dim, size in enumerate(output.shape[:-2]):
        yield Axis(size, [broadcast(each, dim - output.ndim) for each in call.inputs], Along(dim))
    free, sides = -1 if call.named().get("left", True) else -2, "B" if "B" in call.named() else "self"
    inputs = places(call, **{sides: broadcast(call[sides], free)})
    yield Axis(output.shape[free], inputs, Along(output.ndim + free))


@entry(TEMPORARIES, "linalg_solve_triangular.default cholesky_solve.default linalg_cholesky_ex.default")
def _in_columns(call: OpCall, outputs: Outputs) -> list[int] | None:
    """LAPACK takes each matrix by columns, and one for each of the batch."""
    result = outputs[0]
    if result.device.type != "cpu":
        return None
    batch = math.prod(result.shape[:-2])
    return perhaps(batch * math.prod(each.shape[-2:]) * result.dtype.itemsize for each in call.inputs)
