"""The temporaries of convolutions, which depend on the library behind them."""

from __future__ import annotations

import math
from typing import Any

from snugfit._graph.layouts import CONVOLUTIONS, is_channels_last, is_dense_channels_last, uses_onednn
from snugfit._graph.values import is_contiguous
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.copies import perhaps
from snugfit_meta_prop._cost.cuda_convolutions import cuda_workspace
from snugfit_meta_prop._cost.cudnn import Product
from snugfit_meta_prop._cost.onednn import onednn_workspace, unfolded_elements
from snugfit_meta_prop._cost.tables import TEMPORARIES, Guess, Outputs
from snugfit_meta_prop._operators import entry


@entry(TEMPORARIES, CONVOLUTIONS)
def _convolution(call: OpCall, outputs: Outputs) -> list[int] | None:
    (image, weight), output, named = call.inputs[:2], outputs[0], call.named()
    if not (image.dtype.is_floating_point or image.dtype.is_complex):
        return [Guess(8 * math.prod(weight.shape[2:]) * max(image.numel, output.numel))]
    if image.dtype.is_complex:
        return None  # It is priced as the three real ones that it is made of.
    channels_last = is_channels_last(output)
    is_ready = is_dense_channels_last if channels_last else is_contiguous
    sizes = [image.nbytes] * (not is_ready(image))
    if image.device.type == "cuda":
        sizes += [weight.nbytes] * (not is_ready(weight))
    else:
        sizes += [weight.nbytes] * (channels_last + 2 * (not is_contiguous(weight)))
    padding, framed = _even_padding(image, weight, named)
    if framed.shape != image.shape:
        sizes = [*perhaps(sizes), framed.nbytes]
    if image.ndim < weight.ndim:
        image, framed, output = (
            t._replace(shape=(1, *t.shape), stride=(t.numel, *t.stride)) for t in (image, framed, output)
        )
    transposed = "transpose" in call.op.name() or bool(named.get("transposed"))
    if image.device.type == "cuda":
        product = Product.IMAGE_GRADIENT if transposed else Product.OUTPUT
        tensors = (output, weight, image) if transposed else (framed, weight, output)
        geometry = {**named, "padding": padding, "transposed": transposed}
        return sizes + cuda_workspace(product, tensors, geometry, channels_last)
    return [*sizes, *perhaps(_cpu_convolution(image, weight, output, named, transposed))]


def _even_padding(
    image: TensorMetadata, weight: TensorMetadata, named: dict[str, Any]
) -> tuple[list[int], TensorMetadata]:
    """The padding in numbers, and the image that it applies to: "same" may first pad one side of a copy."""
    if named["padding"] != "same":
        return [0] if named["padding"] == "valid" else named["padding"], image
    kernel = weight.shape[2:]
    dilation = list(named["dilation"]) * (len(kernel) // len(named["dilation"]))
    reach = [spacing * (size - 1) for spacing, size in zip(dilation, kernel, strict=True)]
    sizes = (size + far % 2 for size, far in zip(image.shape[-len(kernel) :], reach, strict=True))
    return [far // 2 for far in reach], image._replace(shape=(*image.shape[: -len(kernel)], *sizes))


def _cpu_convolution(
    image: TensorMetadata,
    weight: TensorMetadata,
    output: TensorMetadata,
    named: dict[str, Any],
    transposed: bool,
) -> list[int]:
    groups, kernel = named["groups"], weight.shape[2:]
    columns = unfolded_elements(image if transposed else output, weight)
    unit_steps = all(step == 1 for name in ("stride", "dilation") for step in named[name])
    if not uses_onednn(image, kernel, named):
        pointwise = unit_steps and math.prod(kernel) == 1 and image.shape[2:] == output.shape[2:]
        unfolded = [image.shape[0] * columns * image.dtype.itemsize] * (transposed or not pointwise)
        if len(kernel) == 3:
            # A transposed result starts as a tensor like the image. Groups' columns may outlive their turn.
            unfolded += [image.nbytes] * transposed + unfolded * groups * (groups > 1)
        # Groups run one by one on copies, and their results are joined. A bias is spread by ones.
        ones = output.nbytes // output.shape[1]
        return [*unfolded, *[image.nbytes, output.nbytes] * (groups > 1), ones, output.nbytes * transposed]
    return onednn_workspace(image, weight, output, named, transposed, columns)
