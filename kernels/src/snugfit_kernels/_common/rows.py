"""A tensor of any strides as rows along its last dimension, for kernels that read it where it lies."""

from snugfit_kernels._common.sizes import Sizes


def merged_rows(shape: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
    """The sizes and strides of the leading dimensions, outermost first, with runs of them made one."""
    dims: list[tuple[int, int]] = []
    for size, step in zip(shape[:-1], strides[:-1], strict=True):
        if dims and dims[-1][1] == size * step:
            dims[-1] = dims[-1][0] * size, step
        elif size != 1:
            dims.append((size, step))
    sizes, steps = zip(*(dims or [(1, 0)]), strict=True)
    return sizes, steps
