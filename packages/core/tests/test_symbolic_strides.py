"""The strides of a result whose sizes are symbols."""

import torch

from snugfit._graph.infer import results_of
from snugfit._sizes.symbols import Symbols, sizes_in
from snugfit.plugin import OpCall, TensorMetadata


def test_an_axis_of_length_one_gets_no_stride_that_holds_for_one_size_alone():
    """A single head of keys is repeated so. A plain number there tied each plan to its length."""
    with (symbols := Symbols()).followed():
        length = symbols.new("length", 419)
        keys = TensorMetadata(
            (2, 1, length, 16), (16 * length, 16, 16, 1), torch.float32, torch.device("cpu")
        )
        (found,) = results_of(OpCall(torch.ops.aten.reshape.default, (keys, [2, 1, 1, length, 16])))
        assert [bool(list(sizes_in(each))) for each in found.stride] == [True, True, True, False, False]
