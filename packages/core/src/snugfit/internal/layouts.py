"""How a tensor lies in memory."""

from snugfit._graph.layouts import HALF, channels_last_strides, is_channels_last, is_dense_channels_last
from snugfit._operators.lazy_views import NOT_LAZY, LazyBits, lazy_bits, lazy_bits_after
from snugfit._operators.values import (
    dense_like,
    dense_strides,
    has_strides,
    is_contiguous,
    is_dense,
    memory_order,
    same_layout,
    span_bytes,
)
