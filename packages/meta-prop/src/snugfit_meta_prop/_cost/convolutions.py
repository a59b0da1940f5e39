"""The temporaries of convolutions, which depend on the library behind them."""

from __future__ import annotations

import math
from typing import Any

from snugfit._graph.layouts import CONVOLUTIONS, HALF, is_channels_last, is_dense_channels_last, uses_onednn
from snugfit._graph.values import is_contiguous
from snugfit._torch_private import uses_tf32
from snugfit.plugin import OpCall, TensorMetadata
from snugfit_meta_prop._cost.onednn import onednn_workspace, padded_bytes, unfolded_elements
from snugfit_meta_prop._cost.tables import TEMPORARIES, Outputs
from snugfit_meta_prop._operators import entry

# Kernels that split the inner axis over the whole card took up to 6.6 MiB for that on an H100, at any size.
_CUDNN_SCRATCH_BYTES = 7 << 20


@entry(TEMPORARIES, CONVOLUTIONS)
def _convolution(call: OpCall, outputs: Outputs) -> list[int]:
    (image, weight), output, named = call.inputs[:2], outputs[0], call.named()
    channels_last = is_channels_last(output)
    as_it_is = is_dense_channels_last(image) if channels_last else is_contiguous(image)
    sizes = [image.nbytes] * (not as_it_is) + [weight.nbytes] * (
        channels_last + 2 * (not is_contiguous(weight))
    )
    if named["padding"] == "same" and any(size % 2 == 0 for size in weight.shape[2:]):
        sizes.append(
            image.nbytes // math.prod(image.shape[2:]) * math.prod(size + 1 for size in image.shape[2:])
        )
    if image.ndim < weight.ndim:
        image, output = (
            t._replace(shape=(1, *t.shape), stride=(t.numel, *t.stride)) for t in (image, output)
        )
    transposed = "transpose" in call.op.name() or bool(named.get("transposed"))
    if image.device.type == "cuda":
        return sizes + cudnn_workspace(image, weight, output, named["groups"], transposed)
    return sizes + _cpu_convolution(image, weight, output, named, transposed)


def cudnn_workspace(
    image: TensorMetadata, weight: TensorMetadata, output: TensorMetadata, groups: int, transposed: bool
) -> list[int]:
    """Tensor cores read channels last and the other kernels channels first, so cuDNN's workspace may hold
    both images in the other layout. It does not say in advance; these cases were fitted to measurements."""
    last, depthwise = is_channels_last(output), groups == image.shape[1] > 1
    if depthwise and not last and not transposed:
        return []  # Torch has its own kernel for these.
    multiple = 8 if depthwise or groups == 1 else 16 * groups
    if image.dtype not in HALF and not uses_tf32("convolution"):
        stages, multiple = last or groups > 1, 1
    else:
        aligned = image.shape[1] % multiple == 0 and output.shape[1] % multiple == 0
        pointwise = math.prod(weight.shape[2:]) == 1
        if depthwise:
            direct = not (pointwise or transposed) and image.shape[2:] == output.shape[2:]
        else:
            direct = groups == 1 and (image.dtype in HALF or pointwise)
        stages = not (last and aligned and direct)
    # Narrow groups are padded to whole tiles.
    times = 1 if groups == 1 else 4 if depthwise else 2
    staged = times * (padded_bytes(image, multiple) + padded_bytes(output, multiple)) if stages else 0
    return [staged + 2 * padded_bytes(weight, 8, (0,) if depthwise else (0, 1)) + _CUDNN_SCRATCH_BYTES]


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
            # A transposed result starts as a tensor like the image; a group's columns may outlive their turn.
            unfolded += [image.nbytes] * transposed + unfolded * (groups > 1)
        # Groups run one by one on copies, and their results are joined. A bias is spread by ones.
        ones = output.nbytes // output.shape[1]
        return [*unfolded, *[image.nbytes, output.nbytes] * (groups > 1), ones, output.nbytes * transposed]
    return onednn_workspace(image, weight, output, named, transposed, columns)
