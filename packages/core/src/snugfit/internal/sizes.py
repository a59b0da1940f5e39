"""Sizes as symbols."""

from snugfit._graph.fitted import SymbolicGraph
from snugfit._graph.sized import Extent, Shapes, mapped, with_numbers
from snugfit._sizes.arithmetic import (
    always_divides,
    are_equal,
    bounds,
    common_shape,
    divides,
    factor_of,
    gcd,
    largest,
    lcm,
    strides_like,
)
from snugfit._sizes.conditions import COUNT, READING, CallValues, Conditions, Values, evaluated, late_names
from snugfit._sizes.late import LEARNING, NONZERO, READ, UNIQUE
from snugfit._sizes.symbols import (
    TORCH_NUMBERS,
    Size,
    Symbols,
    current_values,
    followed,
    from_torch,
    in_numbers,
    map_sizes,
    only_numbers,
    resolved,
    sizes_in,
    symbolic_kernels,
    to_torch,
    with_values,
)
