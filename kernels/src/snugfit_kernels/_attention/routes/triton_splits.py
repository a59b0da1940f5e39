# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel that merges the results of split keys, a query to each program."""

import triton
import triton.language as tl

from snugfit_kernels._common.triton_parts import LOG2_E, LOWEST, matrix_at

_TILE = tl.constexpr(32)


@triton.jit(do_not_specialize=["query_length", "rows", "count"])
def merge_kernel(
    results: tl.tensor,
    own_highests: tl.tensor,
    own_log_totals: tl.tensor,
    output: tl.tensor,
    highests: tl.tensor,
    log_totals: tl.tensor,
    output_strides: tl.tuple,
    statistics_strides: tl.tuple,
    inner_batch: tl.tuple,
    query_length: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
) -> None:
    columns, highest, total = (
        tl.arange(0, VALUE_PADDED),
        tl.full([], LOWEST, tl.float32),
        tl.zeros([], tl.float32),
    )
    mixed = tl.zeros([VALUE_PADDED], tl.float32)
    for start in range(0, count, _TILE):
        inside = start + tl.arange(0, _TILE) < count
        at = (start + tl.arange(0, _TILE)) * rows + tl.program_id(0)
        own, logs = (
            tl.load(own_highests + at, inside, LOWEST),
            tl.load(own_log_totals + at, inside, -float("inf")),
        )
        raised = tl.maximum(highest, tl.max(own))
        weights, decay = tl.exp2((own - raised) * LOG2_E + logs), tl.exp2((highest - raised) * LOG2_E)
        # A split in which every key is masked has 0 / 0 for a result.
        has_keys = (logs != -float("inf"))[:, None] & (columns < VALUE)[None, :]
        terms = tl.load(results + at[:, None] * VALUE + columns[None, :], has_keys, 0.0)
        highest, total = raised, total * decay + tl.sum(weights)
        mixed = mixed * decay + tl.sum(terms * weights[:, None], 0)
    index, row = tl.program_id(0) // query_length, (tl.program_id(0) % query_length).to(tl.int64)
    output = (
        matrix_at(output, output_strides, index, inner_batch) + row * output_strides[len(output_strides) - 2]
    )
    tl.store(output + columns, mixed / total, columns < VALUE)
    if highests is not None:
        tl.store(matrix_at(highests, statistics_strides, index, inner_batch) + row, highest)
        tl.store(matrix_at(log_totals, statistics_strides, index, inner_batch) + row, tl.log2(total))
