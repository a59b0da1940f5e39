# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernels of attention's gradients. Each makes the scores again, and none uses atomics.

    weights = exp2((scores - highest) * log2(e) - log_total)
    slopes = weights * (gradient @ value.mT - offset),  where offset = sum(gradient * output)

The slopes are the gradient of the scores. Queries that do not exist read a `log_total` of infinity, which
makes their weights and slopes zero. `WHOLE_QUERIES` and `WHOLE_KEYS` say that the tiles divide that length,
so that no bounds are checked. The other arguments are as in the forward kernel.
"""

import triton
import triton.language as tl

from snugfit_kernels._attention.routes.triton_forward import (
    _add_bias,
    _dot_tf32x3,
    _evens_first,
    _load_rows,
)
from snugfit_kernels._attention.routes.triton_reach import LOWEST_SEEN, reached
from snugfit_kernels._common.triton_parts import LOG2_E, matrix_at


@triton.jit
def _load_tile(pointer: tl.tensor, strides: tl.tuple, place: tl.tuple, BY_KEY: tl.constexpr) -> tl.tensor:
    """A tile of a bias or keep. `place` is the queries and the keys, as a column and a row or the other way
    round, and which of each exist."""
    rows, keys, rows_inside, keys_inside = place
    pointers = pointer + keys * strides[len(strides) - 1]
    if BY_KEY:
        tile = tl.load(pointers, keys_inside, 0)
    else:
        tile = tl.load(pointers + rows * strides[len(strides) - 2], rows_inside & keys_inside, 0)
    return tile


@triton.jit
def _load_column(
    pointer: tl.tensor, strides: tl.tuple, rows: tl.tensor, inside: tl.tensor, OTHER: tl.constexpr
) -> tl.tensor:
    return tl.load(pointer + rows * strides[len(strides) - 2], inside, OTHER)


@triton.jit
def _store_rows(
    pointer: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    length: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, tile.shape[1])[None, :]
    pointers = pointer + rows[:, None] * strides[len(strides) - 2] + columns
    tl.store(pointers, tile, (rows[:, None] < length) & (columns < WIDTH))


@triton.jit
def _pair(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a @ b.T`."""
    return _dot_tf32x3(a, tl.trans(b)) if a.dtype == tl.float32 else tl.dot(a, tl.trans(b))


@triton.jit
def _mix(total: tl.tensor, weights: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """`total + weights @ rows`."""
    if rows.dtype == tl.float32:
        total += _dot_tf32x3(_evens_first(weights), tl.trans(_evens_first(tl.trans(rows))))
    else:
        total = tl.dot(weights.to(rows.dtype), rows, total)
    return total


@triton.jit
def _weights_and_slopes(
    factors: tl.tuple,
    statistics: tl.tuple,
    first: tl.tensor,
    second: tl.tensor,
    keep: tl.tensor,
    fill: tl.tensor,
    scale: tl.tensor,
    HALF_SCORES: tl.constexpr,
) -> tl.tuple:
    """`factors` are tiles of query, key, gradient and value; with each pair swapped, all is transposed."""
    highest, log_total, offset = statistics
    scores = _pair(factors[0], factors[1]) * scale
    if first is not None:
        scores = _add_bias(scores, first, HALF_SCORES)
    if second is not None:
        scores = _add_bias(scores, second, HALF_SCORES)
    if keep is not None:
        scores = tl.where(keep, scores, fill)
    weights = tl.exp2((scores - highest) * LOG2_E - log_total)
    slopes = weights * (_pair(factors[2], factors[3]) - offset)
    if keep is not None:
        slopes = tl.where(keep, slopes, 0.0)
    return weights, slopes


@triton.jit
def _visited(
    bounds: tl.tensor,
    own: tl.tensor,
    length: tl.tensor,
    others: tl.tensor,
    lowest: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The range that a tile meets. It is all, if the `lowest` of the rows' highest scores is masked too."""
    begin, end = 0, others
    if bounds is not None:
        first_seen, after_seen = reached(bounds, own, length, others, TILE)
        begin = tl.where(lowest < LOWEST_SEEN, 0, first_seen * TILE)
        end = tl.where(lowest < LOWEST_SEEN, others, after_seen * TILE)
    return begin, end


@triton.jit
def query_gradient_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, first: tl.tensor, second: tl.tensor, keep: tl.tensor,
    gradient: tl.tensor, output: tl.tensor, highests: tl.tensor, log_totals: tl.tensor, result: tl.tensor,
    offsets: tl.tensor, bounds: tl.tensor,
    fill: tl.tensor, scale: tl.tensor, query_strides: tl.tuple, key_strides: tl.tuple,
    value_strides: tl.tuple, first_strides: tl.tuple, second_strides: tl.tuple, keep_strides: tl.tuple,
    gradient_strides: tl.tuple, output_strides: tl.tuple, highests_strides: tl.tuple,
    log_totals_strides: tl.tuple, result_strides: tl.tuple, offsets_strides: tl.tuple, inner_batch: tl.tuple,
    query_length: tl.tensor, key_length: tl.tensor, HEAD: tl.constexpr, HEAD_PADDED: tl.constexpr,
    VALUE: tl.constexpr, VALUE_PADDED: tl.constexpr, BY_KEY: tl.constexpr, HALF_SCORES: tl.constexpr,
    LONG_OFFSETS: tl.constexpr,
    WHOLE_QUERIES: tl.constexpr, WHOLE_KEYS: tl.constexpr, TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a tile of queries through all keys. It also writes their offsets."""
    OFFSET: tl.constexpr = tl.int64 if LONG_OFFSETS else tl.int32
    tiles = tl.cdiv(query_length, TILE_QUERIES)
    index = tl.program_id(0) // tiles
    rows = (tl.program_id(0) % tiles).to(OFFSET) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    inside = (rows < query_length) | WHOLE_QUERIES
    query = matrix_at(query, query_strides, index, inner_batch)
    key = matrix_at(key, key_strides, index, inner_batch)
    value = matrix_at(value, value_strides, index, inner_batch)
    gradient = matrix_at(gradient, gradient_strides, index, inner_batch)
    output = matrix_at(output, output_strides, index, inner_batch)
    highests = matrix_at(highests, highests_strides, index, inner_batch)
    log_totals = matrix_at(log_totals, log_totals_strides, index, inner_batch)
    if first is not None:
        first = matrix_at(first, first_strides, index, inner_batch)
    if second is not None:
        second = matrix_at(second, second_strides, index, inner_batch)
    if keep is not None:
        keep = matrix_at(keep, keep_strides, index, inner_batch)
    q = _load_rows(query, query_strides, rows, inside, HEAD, HEAD_PADDED)
    g = _load_rows(gradient, gradient_strides, rows, inside, VALUE, VALUE_PADDED)
    mixed = _load_rows(output, output_strides, rows, inside, VALUE, VALUE_PADDED)
    offset = tl.sum(g.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(matrix_at(offsets, offsets_strides, index, inner_batch) + rows, offset, inside)
    statistics = (
        _load_column(highests, highests_strides, rows, inside, 0.0)[:, None],
        _load_column(log_totals, log_totals_strides, rows, inside, float("inf"))[:, None],
        offset[:, None],
    )

    total = tl.zeros([TILE_QUERIES, HEAD_PADDED], tl.float32)
    begin, end = _visited(bounds, rows, query_length, key_length, tl.min(statistics[0]), TILE_KEYS)
    for start in range(begin, end, TILE_KEYS):
        keys = tl.multiple_of(start, TILE_KEYS) + tl.arange(0, TILE_KEYS).to(OFFSET)
        exists = (keys < key_length) | WHOLE_KEYS
        place = rows[:, None], keys[None, :], inside[:, None], exists[None, :]
        one = None if first is None else _load_tile(first, first_strides, place, BY_KEY & 1)
        two = None if second is None else _load_tile(second, second_strides, place, BY_KEY & 2)
        kept = None if keep is None else _load_tile(keep, keep_strides, place, BY_KEY & 4)
        k = _load_rows(key, key_strides, keys, exists, HEAD, HEAD_PADDED)
        v = _load_rows(value, value_strides, keys, exists, VALUE, VALUE_PADDED)
        slopes = _weights_and_slopes((q, k, g, v), statistics, one, two, kept, fill, scale, HALF_SCORES)[1]
        total = _mix(total, tl.where(exists[None, :], slopes, 0.0), k)
    result = matrix_at(result, result_strides, index, inner_batch)
    _store_rows(result, result_strides, rows, query_length, total * scale, HEAD)


@triton.jit
def key_value_gradients_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, first: tl.tensor, second: tl.tensor, keep: tl.tensor,
    gradient: tl.tensor, offsets: tl.tensor, highests: tl.tensor, log_totals: tl.tensor, for_key: tl.tensor,
    for_value: tl.tensor, bounds: tl.tensor,
    fill: tl.tensor, scale: tl.tensor, query_strides: tl.tuple, key_strides: tl.tuple,
    value_strides: tl.tuple, first_strides: tl.tuple, second_strides: tl.tuple, keep_strides: tl.tuple,
    gradient_strides: tl.tuple, offsets_strides: tl.tuple, highests_strides: tl.tuple,
    log_totals_strides: tl.tuple, for_key_strides: tl.tuple, for_value_strides: tl.tuple,
    inner_batch: tl.tuple, query_length: tl.tensor, key_length: tl.tensor, HEAD: tl.constexpr,
    HEAD_PADDED: tl.constexpr, VALUE: tl.constexpr, VALUE_PADDED: tl.constexpr, BY_KEY: tl.constexpr,
    HALF_SCORES: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    WHOLE_QUERIES: tl.constexpr, WHOLE_KEYS: tl.constexpr, TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes a tile of keys through all queries. Its tiles of scores are transposed."""
    OFFSET: tl.constexpr = tl.int64 if LONG_OFFSETS else tl.int32
    tiles = tl.cdiv(key_length, TILE_KEYS)
    index = tl.program_id(0) // tiles
    keys = (tl.program_id(0) % tiles).to(OFFSET) * TILE_KEYS + tl.arange(0, TILE_KEYS)
    exists = (keys < key_length) | WHOLE_KEYS
    query = matrix_at(query, query_strides, index, inner_batch)
    key = matrix_at(key, key_strides, index, inner_batch)
    value = matrix_at(value, value_strides, index, inner_batch)
    gradient = matrix_at(gradient, gradient_strides, index, inner_batch)
    offsets = matrix_at(offsets, offsets_strides, index, inner_batch)
    highests = matrix_at(highests, highests_strides, index, inner_batch)
    log_totals = matrix_at(log_totals, log_totals_strides, index, inner_batch)
    if first is not None:
        first = matrix_at(first, first_strides, index, inner_batch)
    if second is not None:
        second = matrix_at(second, second_strides, index, inner_batch)
    if keep is not None:
        keep = matrix_at(keep, keep_strides, index, inner_batch)
    k = _load_rows(key, key_strides, keys, exists, HEAD, HEAD_PADDED)
    v = _load_rows(value, value_strides, keys, exists, VALUE, VALUE_PADDED)

    key_total = tl.zeros([TILE_KEYS, HEAD_PADDED], tl.float32)
    value_total = tl.zeros([TILE_KEYS, VALUE_PADDED], tl.float32)
    lowest = tl.zeros([], tl.float32)
    if bounds is not None:
        for start in range(0, query_length, 1024):
            some = start + tl.arange(0, 1024)
            lowest = tl.minimum(
                lowest, tl.min(_load_column(highests, highests_strides, some, some < query_length, 0.0))
            )
    begin, end = _visited(bounds, keys, key_length, query_length, lowest, TILE_QUERIES)
    for start in range(begin, end, TILE_QUERIES):
        rows = tl.multiple_of(start, TILE_QUERIES) + tl.arange(0, TILE_QUERIES).to(OFFSET)
        inside = (rows < query_length) | WHOLE_QUERIES
        place = rows[None, :], keys[:, None], inside[None, :], exists[:, None]
        one = None if first is None else _load_tile(first, first_strides, place, BY_KEY & 1)
        two = None if second is None else _load_tile(second, second_strides, place, BY_KEY & 2)
        kept = None if keep is None else _load_tile(keep, keep_strides, place, BY_KEY & 4)
        q = _load_rows(query, query_strides, rows, inside, HEAD, HEAD_PADDED)
        g = _load_rows(gradient, gradient_strides, rows, inside, VALUE, VALUE_PADDED)
        statistics = (
            _load_column(highests, highests_strides, rows, inside, 0.0)[None, :],
            _load_column(log_totals, log_totals_strides, rows, inside, float("inf"))[None, :],
            _load_column(offsets, offsets_strides, rows, inside, 0.0)[None, :],
        )
        weights, slopes = _weights_and_slopes(
            (k, q, v, g), statistics, one, two, kept, fill, scale, HALF_SCORES
        )
        value_total = _mix(value_total, weights, g)
        key_total = _mix(key_total, slopes, q)
    for_key = matrix_at(for_key, for_key_strides, index, inner_batch)
    for_value = matrix_at(for_value, for_value_strides, index, inner_batch)
    _store_rows(for_key, for_key_strides, keys, key_length, key_total * scale, HEAD)
    _store_rows(for_value, for_value_strides, keys, key_length, value_total, VALUE)


@triton.jit
def _load_mask_of(
    pointer: tl.tensor, strides: tl.tuple, matrix: tl.tuple, place: tl.tuple, BY_KEY: tl.constexpr
) -> tl.tensor:
    return _load_tile(matrix_at(pointer, strides, matrix[0], matrix[1]), strides, place, BY_KEY)


@triton.jit(do_not_specialize=["sharing", "steps", "splits"])
def bias_gradient_kernel(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, first: tl.tensor, second: tl.tensor, keep: tl.tensor,
    gradient: tl.tensor, offsets: tl.tensor, highests: tl.tensor, log_totals: tl.tensor, result: tl.tensor,
    fill: tl.tensor, scale: tl.tensor, query_strides: tl.tuple, key_strides: tl.tuple,
    value_strides: tl.tuple, first_strides: tl.tuple, second_strides: tl.tuple, keep_strides: tl.tuple,
    gradient_strides: tl.tuple, offsets_strides: tl.tuple, highests_strides: tl.tuple,
    log_totals_strides: tl.tuple, result_strides: tl.tuple, inner_batch: tl.tuple, query_length: tl.tensor,
    key_length: tl.tensor, HEAD: tl.constexpr, HEAD_PADDED: tl.constexpr, VALUE: tl.constexpr,
    VALUE_PADDED: tl.constexpr, BY_KEY: tl.constexpr, HALF_SCORES: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    sharing: tl.tensor, steps: tl.tensor, splits: tl.tensor, count: tl.tensor, OWN: tl.constexpr,
    SUMS_QUERIES: tl.constexpr, SUMS_KEYS: tl.constexpr,
    WHOLE_QUERIES: tl.constexpr, WHOLE_KEYS: tl.constexpr, TILE_QUERIES: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One program adds up the slopes for one tile of bias number `OWN`, over one split of the `steps`.

    A step is one of the matrices `sharing` the bias, and a tile of each axis that it is broadcast along.
    The splits of the result lie `count` elements apart.
    """
    OFFSET: tl.constexpr = tl.int64 if LONG_OFFSETS else tl.int32
    query_tiles, key_tiles = tl.cdiv(query_length, TILE_QUERIES), tl.cdiv(key_length, TILE_KEYS)
    # Programs that read the same queries, keys and values run together.
    rest = tl.program_id(0)
    own_rows, own_keys = tl.arange(0, TILE_QUERIES).to(OFFSET), tl.arange(0, TILE_KEYS).to(OFFSET)
    if not SUMS_KEYS:
        own_keys += (rest % key_tiles).to(OFFSET) * TILE_KEYS
        rest = rest // key_tiles
    if not SUMS_QUERIES:
        own_rows += (rest % query_tiles).to(OFFSET) * TILE_QUERIES
        rest = rest // query_tiles
    split, base = rest % splits, rest // splits * sharing
    own_place = (
        own_rows[:, None],
        own_keys[None, :],
        own_rows[:, None] < query_length,
        own_keys[None, :] < key_length,
    )
    if OWN == 0:
        own = _load_mask_of(first, first_strides, (base, inner_batch), own_place, BY_KEY & 1)
    else:
        own = _load_mask_of(second, second_strides, (base, inner_batch), own_place, BY_KEY & 2)

    total = tl.zeros([TILE_QUERIES, TILE_KEYS], tl.float32)
    for step in range(split, steps, splits):
        rows, keys, index = own_rows, own_keys, step
        if SUMS_KEYS:
            keys += (index % key_tiles).to(OFFSET) * TILE_KEYS
            index = index // key_tiles
        if SUMS_QUERIES:
            rows += (index % query_tiles).to(OFFSET) * TILE_QUERIES
            index = index // query_tiles
        index += base
        inside, exists = (rows < query_length) | WHOLE_QUERIES, (keys < key_length) | WHOLE_KEYS
        matrix = index, inner_batch
        place = rows[:, None], keys[None, :], inside[:, None], exists[None, :]
        one = own if OWN == 0 else _load_mask_of(first, first_strides, matrix, place, BY_KEY & 1)
        two = own if OWN == 1 else None
        if second is not None and OWN == 0:
            two = _load_mask_of(second, second_strides, matrix, place, BY_KEY & 2)
        kept = None if keep is None else _load_mask_of(keep, keep_strides, matrix, place, BY_KEY & 4)
        at_query = matrix_at(query, query_strides, index, inner_batch)
        at_key = matrix_at(key, key_strides, index, inner_batch)
        at_gradient = matrix_at(gradient, gradient_strides, index, inner_batch)
        at_value = matrix_at(value, value_strides, index, inner_batch)
        at_highests = matrix_at(highests, highests_strides, index, inner_batch)
        at_log_totals = matrix_at(log_totals, log_totals_strides, index, inner_batch)
        at_offsets = matrix_at(offsets, offsets_strides, index, inner_batch)
        factors = (
            _load_rows(at_query, query_strides, rows, inside, HEAD, HEAD_PADDED),
            _load_rows(at_key, key_strides, keys, exists, HEAD, HEAD_PADDED),
            _load_rows(at_gradient, gradient_strides, rows, inside, VALUE, VALUE_PADDED),
            _load_rows(at_value, value_strides, keys, exists, VALUE, VALUE_PADDED),
        )
        statistics = (
            _load_column(at_highests, highests_strides, rows, inside, 0.0)[:, None],
            _load_column(at_log_totals, log_totals_strides, rows, inside, float("inf"))[:, None],
            _load_column(at_offsets, offsets_strides, rows, inside, 0.0)[:, None],
        )
        slopes = _weights_and_slopes(factors, statistics, one, two, kept, fill, scale, HALF_SCORES)[1]
        total += tl.where(exists[None, :], slopes, 0.0) if SUMS_KEYS else slopes

    result = matrix_at(result, result_strides, base, inner_batch) + split.to(tl.int64) * count
    _store_sums(result, result_strides, own_place, total, SUMS_QUERIES, SUMS_KEYS)


@triton.jit
def _store_sums(
    pointer: tl.tensor,
    strides: tl.tuple,
    place: tl.tuple,
    total: tl.tensor,
    SUMS_QUERIES: tl.constexpr,
    SUMS_KEYS: tl.constexpr,
) -> None:
    rows, keys, rows_inside, keys_inside = place
    if SUMS_KEYS:
        total = tl.sum(total, 1, keep_dims=True)
        keys, keys_inside = tl.zeros([1, 1], tl.int32), tl.full([1, 1], True, tl.int1)
    if SUMS_QUERIES:
        total = tl.sum(total, 0, keep_dims=True)
        rows, rows_inside = tl.zeros([1, 1], tl.int32), tl.full([1, 1], True, tl.int1)
    tl.store(pointer + rows * strides[len(strides) - 2] + keys, total, rows_inside & keys_inside)


@triton.jit(do_not_specialize=["splits"])
def sum_kernel(
    partials: tl.tensor, result: tl.tensor, count: tl.tensor, splits: tl.tensor, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    total, pointers = tl.zeros([TILE], tl.float32), partials + at
    for _ in range(splits):
        total += tl.load(pointers, at < count)
        pointers += count
    tl.store(result + at, total, at < count)
