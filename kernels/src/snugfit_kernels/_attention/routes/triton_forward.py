# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernel: one program takes a tile of queries through all keys with an online softmax.

Like every module that imports Triton, it is itself imported on first use. Each tuple of strides is
(*batch, row, column), with 0 where an operand broadcasts. The biases `first` and `second`, `keep` and the
statistics are None when absent, as are the `bounds` of `reach` and `split_keys`; so is `inside`, the keys
that exist, for a full tile.
"""

import triton
import triton.language as tl

from snugfit_kernels._attention.routes.triton_reach import LOWEST_SEEN, reached
from snugfit_kernels._common.triton_parts import LOG2_E, LOWEST, matrix_at, split_float


@triton.jit
def _load_rows(
    pointer: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """Rows of a query, key or value, with zeros beyond `WIDTH` and in rows not `inside`."""
    columns = tl.arange(0, PADDED).to(rows.dtype)[None, :]
    pointers = pointer + rows[:, None] * strides[len(strides) - 2] + columns * strides[len(strides) - 1]
    if inside is not None:
        tile = tl.load(pointers, inside[:, None] & (columns < WIDTH), 0.0)
    elif WIDTH < PADDED:
        tile = tl.load(pointers, columns < WIDTH, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _load_mask(
    pointer: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    keys: tl.tensor,
    inside: tl.tensor,
    BY_KEY: tl.constexpr,
) -> tl.tensor:
    """A tile of a bias or keep; a single row of it if all queries share that."""
    pointers = pointer + keys[None, :] * strides[len(strides) - 1]
    if not BY_KEY:
        pointers += rows[:, None] * strides[len(strides) - 2]
    return tl.load(pointers) if inside is None else tl.load(pointers, inside[None, :], 0)


@triton.jit
def _add_bias(scores: tl.tensor, bias: tl.tensor, HALF_SCORES: tl.constexpr) -> tl.tensor:
    scores += bias.to(tl.float32)
    # float16's minimum swallows a score only when the sum is rounded to float16.
    return scores.to(tl.float16).to(tl.float32) if HALF_SCORES else scores


@triton.jit
def _dot_tf32x3(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A float32 product from three tf32 ones: Triton's "tf32x3" without its many checks for infinity."""
    a_high, a_low = split_float(a)
    b_high, b_low = split_float(b)
    small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
    return tl.dot(a_high, b_high, small, input_precision="tf32")


@triton.jit
def _evens_first(x: tl.tensor) -> tl.tensor:
    """Reorder each eight columns as 0 2 4 6 1 3 5 7."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 4, 2).permute(0, 1, 3, 2).reshape(x.shape[0], x.shape[1])


@triton.jit
def _accumulate(
    running: tl.tensor, lost: tl.tensor, decay: tl.tensor, term: tl.tensor, COMPENSATED: tl.constexpr
) -> tl.tuple:
    """`running * decay + term`. Kahan's compensation carries what rounding `lost` into the next sum."""
    running *= decay
    if COMPENSATED:
        term += lost * decay
        lost = term - ((running + term) - running)
    return running + term, lost


@triton.jit
def _attend_tile(
    state: tl.tuple,
    q: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    inside: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    keep: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    first_strides: tl.tuple,
    second_strides: tl.tuple,
    keep_strides: tl.tuple,
    fill: tl.tensor,
    scale: tl.tensor,
    HEAD: tl.constexpr,
    VALUE: tl.constexpr,
    BY_KEY: tl.constexpr,
    HALF_SCORES: tl.constexpr,
    COMPENSATED: tl.constexpr,
) -> tl.tuple:
    """Fold one tile of keys into each row's highest score, sum of weights and weighted sum of values."""
    highest, total, total_lost, mixed, mixed_lost = state
    # Loaded after the product, an unaligned mask makes Triton do the softmax twice, in two layouts.
    if first is not None:
        first = _load_mask(first, first_strides, rows, keys, inside, BY_KEY & 1)
    if second is not None:
        second = _load_mask(second, second_strides, rows, keys, inside, BY_KEY & 2)
    if keep is not None:
        keep = _load_mask(keep, keep_strides, rows, keys, inside, BY_KEY & 4)
    k = _load_rows(key, key_strides, keys, inside, HEAD, q.shape[1])
    scores = _dot_tf32x3(q, tl.trans(k)) if q.dtype == tl.float32 else tl.dot(q, tl.trans(k))
    # Masked scores may be near the lowest float, where a factor log2(e) overflows: they take it only after
    # the maximum is subtracted. Unmasked ones take it for free with the scale.
    UNMASKED: tl.constexpr = first is None and keep is None
    EXPONENT: tl.constexpr = 1.0 if UNMASKED else LOG2_E
    scores *= scale * LOG2_E if UNMASKED else scale
    if first is not None:
        scores = _add_bias(scores, first, HALF_SCORES)
    if second is not None:
        scores = _add_bias(scores, second, HALF_SCORES)
    if keep is not None:
        scores = tl.where(keep, scores, fill)
    if inside is not None:
        scores = tl.where(inside[None, :], scores, -float("inf"))

    raised = tl.maximum(highest, tl.max(scores, 1))
    weights = tl.exp2((scores - raised[:, None]) * EXPONENT)
    decay = tl.exp2((highest - raised) * EXPONENT)
    v = _load_rows(value, value_strides, keys, inside, VALUE, mixed.shape[1])
    if q.dtype == tl.float32:
        # In this order of keys, each thread already holds the weights that a tf32 product wants from it.
        term = _dot_tf32x3(_evens_first(weights), tl.trans(_evens_first(tl.trans(v))))
        mixed, mixed_lost = _accumulate(mixed, mixed_lost, decay[:, None], term, COMPENSATED)
    else:
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None])
    total, total_lost = _accumulate(total, total_lost, decay, tl.sum(weights, 1), COMPENSATED)
    return raised, total, total_lost, mixed, mixed_lost


@triton.jit(do_not_specialize=["query_length", "query_tiles", "split_programs"])
def attention_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    keep: tl.tensor,
    output: tl.tensor,
    highests: tl.tensor,
    log_totals: tl.tensor,
    bounds: tl.tensor,
    fill: tl.tensor,
    scale: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    first_strides: tl.tuple,
    second_strides: tl.tuple,
    keep_strides: tl.tuple,
    output_strides: tl.tuple,
    statistics_strides: tl.tuple,
    inner_batch: tl.tuple,
    query_length: tl.tensor,
    key_length: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_PADDED: tl.constexpr,
    VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr,
    BY_KEY: tl.constexpr,  # a bit each for first, second and keep: all queries share one row of it
    HALF_SCORES: tl.constexpr,
    LONG_OFFSETS: tl.constexpr,
    query_tiles: tl.tensor,
    split_keys: tl.tensor,
    split_programs: tl.tensor,
    COMPENSATED: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    program, begin = tl.program_id(0), 0
    if split_keys is not None:
        split, program = program // split_programs, program % split_programs
        begin, earlier = split * split_keys, split * (split_programs // query_tiles) * query_length
        key_length = tl.minimum(key_length, begin + split_keys)
        output, highests, log_totals = output + earlier * VALUE, highests + earlier, log_totals + earlier
    index, tile = program // query_tiles, program % query_tiles
    query = matrix_at(query, query_strides, index, inner_batch)
    key = matrix_at(key, key_strides, index, inner_batch)
    value = matrix_at(value, value_strides, index, inner_batch)
    if first is not None:
        first = matrix_at(first, first_strides, index, inner_batch)
    if second is not None:
        second = matrix_at(second, second_strides, index, inner_batch)
    if keep is not None:
        keep = matrix_at(keep, keep_strides, index, inner_batch)

    OFFSET: tl.constexpr = tl.int64 if LONG_OFFSETS else tl.int32
    targets = tile.to(OFFSET) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    rows = tl.minimum(targets, query_length - 1)  # spare rows repeat the last one, so loads need no mask
    q = _load_rows(query, query_strides, rows, None, HEAD, HEAD_PADDED)
    # From a finite start, keys of -inf weigh 0, and a row of nothing else ends as 0 / 0, as in softmax.
    highest = tl.full([TILE_QUERIES], LOWEST, tl.float32)
    total, mixed = tl.zeros([TILE_QUERIES], tl.float32), tl.zeros([TILE_QUERIES, VALUE_PADDED], tl.float32)
    state = highest, total, total, mixed, mixed

    # The last tile of keys goes first, so that the loop over the full ones checks no bounds.
    keys, last = tl.arange(0, TILE_KEYS).to(OFFSET), (key_length - 1) // TILE_KEYS * TILE_KEYS
    state = _attend_tile(
        state, q, rows, last + keys, last + keys < key_length, key, value, first, second, keep, key_strides,
        value_strides, first_strides, second_strides, keep_strides, fill, scale, HEAD, VALUE, BY_KEY,
        HALF_SCORES, COMPENSATED,
    )  # fmt: skip
    end = last
    if bounds is not None:
        first_seen, after_seen = reached(bounds, targets, query_length, key_length, TILE_KEYS)
    # With bounds, the tiles before and after them follow, if a row has seen nothing that outweighs them.
    for side in range(1 if bounds is None else 3):
        if bounds is not None:
            begin = tl.where(side == 0, first_seen, tl.where(side == 1, 0, after_seen)) * TILE_KEYS
            end = tl.where(side == 2, last, tl.where(side == 0, after_seen, first_seen) * TILE_KEYS)
            end = tl.where((side == 0) | (tl.min(state[0]) < LOWEST_SEEN), tl.minimum(end, last), 0)
        for start in range(begin, end, TILE_KEYS):
            state = _attend_tile(
                state, q, rows, tl.multiple_of(start, TILE_KEYS) + keys, None, key, value, first, second,
                keep, key_strides, value_strides, first_strides, second_strides, keep_strides, fill, scale,
                HEAD, VALUE, BY_KEY, HALF_SCORES, COMPENSATED,
            )  # fmt: skip

    total, mixed = state[1], state[3]
    columns = tl.arange(0, VALUE_PADDED)[None, :]
    output = matrix_at(output, output_strides, index, inner_batch)
    output += targets[:, None] * output_strides[len(output_strides) - 2] + columns
    tl.store(output, mixed / total[:, None], (targets[:, None] < query_length) & (columns < VALUE))
    if highests is not None:
        highest = state[0] / LOG2_E if first is None and keep is None else state[0]
        highests = matrix_at(highests, statistics_strides, index, inner_batch)
        log_totals = matrix_at(log_totals, statistics_strides, index, inner_batch)
        tl.store(highests + targets, highest, targets < query_length)
        tl.store(log_totals + targets, tl.log2(total), targets < query_length)
