"""A file for each family of operators, with its axes, costs and derivatives."""

from snugfit_meta_prop._ops import (  # noqa: F401
    attention,
    channel_norms,
    convolutions,
    distances,
    dropout,
    elementwise,
    grouped_products,
    indexing,
    losses,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    row_norms,
    scans,
    scatters,
    selections,
    shapes,
    softmax,
)
