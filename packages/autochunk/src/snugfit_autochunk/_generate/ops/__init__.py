"""The operators that a generated kernel can hold, a file for each family."""

# Importing these fills the table.
from snugfit_autochunk._generate.ops import (  # noqa: F401
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    views,
)
