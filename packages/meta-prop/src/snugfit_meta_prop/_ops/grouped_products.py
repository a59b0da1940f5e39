"""`_grouped_mm`: runs of rows, each with a matrix of its own, as in a mixture of experts.

`offs` says where each run ends. It is on the device, so a piece gets its own by arithmetic there.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from snugfit.internal.layouts import is_contiguous
from snugfit.internal.operators import Emit, infer
from snugfit.plugin import Along, Axis, OpCall, Part, Rates, TensorMetadata
from snugfit_meta_prop._ops.libraries.blas import gemm_temporaries
from snugfit_meta_prop._ops.products import with_gradients
from snugfit_meta_prop._tables.axes import again, rule, summed
from snugfit_meta_prop._tables.costs import FLOPS, TEMPORARIES, WORK, Outputs, peak_flops
from snugfit_meta_prop._tables.derivatives import Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten

# CUTLASS keeps 512 bytes of descriptors for each multiprocessor: 66 KiB on an H100. This allows for 256.
_GROUPED_SCRATCH_BYTES = 128 << 10


def _ends(emit: Emit, named: dict[str, Any], part: Part) -> Any:
    return emit(
        aten.clamp.default, emit(aten.sub.Tensor, named["offs"], part.start), 0, part.stop - part.start
    )


@rule("_grouped_mm.default")
def _grouped_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Kernels want each line of an operand aligned, which a piece keeps only if the rows are those lines."""
    if call["offs"] is None or call["bias"] is not None or call.inputs[0].ndim != 2:
        return
    left, right, ends = call.inputs

    def of_rows(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        return again(emit, call.op, named, offs=_ends(emit, named, part))

    def summed_over_rows(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """A piece leaves most runs empty, and on some cards the kernel does not write their results."""
        own = _ends(emit, named, part)
        starts = emit(aten.constant_pad_nd.default, own, [1, -1])
        is_empty = emit(aten.reshape.default, emit(aten.eq.Tensor, starts, own), [ends.numel, 1, 1])
        return emit(aten.masked_fill.Scalar, again(emit, call.op, named, offs=own), is_empty, 0)

    if right.ndim == 3 and is_contiguous(left) and is_contiguous(output):
        yield Axis(left.shape[0], [Along(0), None, None], Along(0), of_rows, positional=True)
    elif right.ndim == 2 and is_contiguous(right) and left.stride == (1, left.shape[0]):
        axis = summed(call, right.shape[0], [Along(1), Along(0), None], summed_over_rows)
        yield replace(axis, positional=True)


@entry(FLOPS, "_grouped_mm.default")
def _grouped_flops(call: OpCall, output: TensorMetadata) -> int:
    """Where the runs lie along the inner axis, each group sums over its own run only."""
    left, right = call.inputs[:2]
    return (
        2 * left.shape[-1] * (math.prod(output.shape[1:]) if left.ndim == right.ndim == 2 else output.numel)
    )


@entry(WORK, "_grouped_mm.default")
def _grouped_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    busy = rates.busy_share(math.prod(output.shape[:-2]), *output.shape[-2:])
    return math.hypot(flops / max(peak_flops(rates, call.inputs[0], "matmul") * busy, 1), moving)


@entry(TEMPORARIES, "_grouped_mm.default")
def _grouped_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """CUDA's kernel for bfloat16 has each group's addresses and strides in memory, and a workspace."""
    first, output = call.inputs[0], outputs[0]
    groups = call["offs"].numel if call["offs"] is not None else first.shape[0]
    workspace = [128 * groups, _GROUPED_SCRATCH_BYTES] * (output.device.type == "cuda")
    return [4096, *workspace, *gemm_temporaries([first], output)]


@derivative("_grouped_mm.default")
def _grouped_derivative(site: Site) -> Linearised | None:
    emit, call = site.emit, site.call
    if [each.ndim for each in call.inputs] != [2, 3, 1] or call["offs"] is None or call["out_dtype"]:
        return None
    (source, weights, ends), output = site.inputs, infer(call).output
    by_columns = call.inputs[1].stride[1] == 1
    if not is_contiguous(output) or not is_contiguous(call.inputs[0]) or not _describes_groups(call, output):
        return None

    def gradients(cotangent: fx.Node) -> Gradients:
        rows = cotangent if emit.value(cotangent).stride == output.stride else emit.copy(cotangent)
        first = second = None
        if site.wanted[1] and by_columns:
            second = emit.transpose(emit(call.op, emit.transpose(rows), source, ends))
        elif site.wanted[1]:
            second = emit(call.op, emit.transpose(source), rows, ends)
        if site.wanted[0]:
            first = emit(call.op, rows, emit.transpose(weights), ends)
        return [first, second, None]

    return with_gradients(site, gradients)


def _describes_groups(call: OpCall, output: TensorMetadata) -> bool:
    """Whether the product that reduces over each run of rows can be inferred for this dtype."""
    turned = output._replace(shape=output.shape[::-1], stride=output.stride[::-1])
    try:
        infer(OpCall(call.op, (turned, call.inputs[0], call.inputs[2])))
    except RuntimeError:
        return False
    return True
