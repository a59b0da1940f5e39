"""Matrix products. Their axes come from a label for each dimension, as in einsum.

The gradient of an operand that a batch shares is one product that reduces over it.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.layouts import HALF, dense_strides, is_contiguous, memory_order
from snugfit.internal.operators import Emit, einsum_labels, operators
from snugfit.internal.sizes import common_shape
from snugfit.plugin import Axis, OpCall, Part, Rates, Reduction, TensorMetadata
from snugfit_kernels.internal import cublas_widens, padded_linear_workspace, widening_workspace
from snugfit_meta_prop._derivatives.spellings import summed_to
from snugfit_meta_prop._ops.libraries.blas import blas_reads, gemm_temporaries
from snugfit_meta_prop._tables.axes import Labels, again, batch_labels, label_places, labelled, rule
from snugfit_meta_prop._tables.costs import FLOPS, TEMPORARIES, WORK, Outputs, Perhaps, peak_flops, perhaps
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import LINEAR_LAYERS, MATRIX_PRODUCTS, entry

aten = torch.ops.aten


WIDENING_PRODUCT = torch.ops.snugfit.add_product_.default


def _summed(
    call: OpCall,
    inputs: Sequence[Labels],
    label: Hashable,
    output: TensorMetadata,
    add: Callable[[Emit, dict[str, Any], Any], object],
) -> Iterator[Axis]:
    """`add(emit, named, total)` adds the call on a piece of the inner axis into a total of full precision."""
    places = label_places(call, inputs, label)
    sizes = [tensor.shape[place.dim] for tensor, place in zip(call.inputs, places, strict=True) if place]
    wide = torch.float32 if output.dtype in HALF else output.dtype

    def apply(emit: Emit, named: dict[str, Any], part: Part) -> Any:
        """No partial result is made: the work waits until there is a total to add it into."""
        return (partial(add, emit, named),)

    def merge(emit: Emit, state: Sequence[Any], waiting: Sequence[Any]) -> None:
        waiting[0](state[0])

    def finish(emit: Emit, state: Sequence[Any]) -> Any:
        return state[0] if wide == output.dtype else emit(aten._to_copy.default, state[0], dtype=output.dtype)

    if sizes:
        total = output._replace(dtype=wide, stride=dense_strides(output.shape))
        yield Axis(sizes[0], places, None, apply, Reduction([(total, 0)], merge, finish))


def _add_product(
    left: TensorMetadata, right: TensorMetadata, emit: Emit, total: Any, first: Any, second: Any
) -> None:
    """Adds `first @ second`, which are pieces of `left` and `right` along their inner axis."""
    batch: tuple[int, ...]
    if right.ndim <= 2:
        batch, rows = (), math.prod(left.shape[:-1])
    else:
        batch, rows = common_shape(left.shape[:-2], right.shape[:-2]), math.prod(left.shape[-2:-1])
    columns = right.shape[-1] if right.ndim > 1 else 1
    stack: list[int] = [math.prod(batch)] if batch else []

    def as_matrices(piece: Any, whole: TensorMetadata, shape: list[int]) -> Any:
        if batch and whole.shape[:-2] != batch:
            piece = emit(aten.expand.default, piece, [*batch, *shape])
        elif whole.ndim == len(stack) + 2:
            return piece
        return emit(aten.reshape.default, piece, [*stack, *shape])

    if batch and left.ndim == 1:
        first = emit(aten.reshape.default, first, [1, -1])
    if not left.ndim == right.ndim == len(stack) + 2:
        total = emit(aten.reshape.default, total, [*stack, rows, columns])
    op = WIDENING_PRODUCT if left.dtype in HALF else aten.baddbmm_.default if batch else aten.addmm_.default
    emit(op, total, as_matrices(first, left, [rows, -1]), as_matrices(second, right, [-1, columns]))


@rule("matmul.default mm.default bmm.default mv.default dot.default")
def _matmul_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    left, right = call.inputs
    rows, columns = ["rows"] * (left.ndim > 1), ["columns"] * (right.ndim > 1)
    inputs: list[Labels] = [
        [*batch_labels(left.ndim - 2), *rows, "inner"],
        [*batch_labels(right.ndim - 2), "inner", *columns],
    ]
    yield from labelled(
        call, inputs, [*batch_labels(max(left.ndim, right.ndim) - 2), *rows, *columns], output
    )

    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        first, second = (named[argument.name] for argument in call.op._schema.arguments)
        _add_product(left, right, emit, total, first, second)

    yield from _summed(call, inputs, "inner", output, add)


@rule("addmm.default baddbmm.default")
def _addmm_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    batch = batch_labels(output.ndim - 2)
    result = [*batch, "rows", "columns"]
    addend = result[output.ndim - call.inputs[0].ndim :]
    return labelled(call, [addend, [*batch, "rows", "inner"], [*batch, "inner", "columns"]], result, output)


@rule(LINEAR_LAYERS)
def linear_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    source, weight, *bias = call.inputs

    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        transposed = weight._replace(shape=weight.shape[::-1], stride=weight.stride[::-1])
        second = emit(aten.permute.default, named["weight"], [1, 0])
        _add_product(source, transposed, emit, total, named["input"], second)

    if weight.ndim == 2:
        result = [*batch_labels(source.ndim - 1), "out"]
        biases = (result[output.ndim - each.ndim :] for each in bias)
        inputs: list[Labels] = [[*result[:-1], "in"], ["out", "in"], *biases]
        yield from labelled(call, inputs, result, output)
        if not bias:
            yield from _summed(call, inputs, "in", output, add)


@rule("outer.default")
def _outer_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return labelled(call, ["i", "j"], "ij", output)


@rule("einsum.default")
def _einsum_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    def add(emit: Emit, named: dict[str, Any], total: Any) -> None:
        tensors = named["tensors"]
        if output.dtype in HALF:
            tensors = [emit(aten._to_copy.default, each, dtype=torch.float32) for each in tensors]
        emit(aten.add_.Tensor, total, again(emit, call.op, named, tensors=tensors))

    inputs, result = einsum_labels(call["equation"], [tensor.ndim for tensor in call.inputs])
    repeated = {label for labels in inputs for label in labels if labels.count(label) > 1}
    for axis, label in zip(labelled(call, inputs, result, output), result, strict=True):
        if label not in repeated:
            yield axis
    for label in sorted({label for labels in inputs for label in labels} - {*result, *repeated}, key=str):
        yield from _summed(call, inputs, label, output, add)


ACCUMULATING_PRODUCTS = [*operators("addmm_.default baddbmm_.default"), WIDENING_PRODUCT]


@entry(FLOPS, [*operators("mm bmm mv dot matmul.default"), *LINEAR_LAYERS])
def _product_flops(call: OpCall, output: TensorMetadata) -> int:
    return 2 * output.numel * call.inputs[0].shape[-1]


@entry(FLOPS, [*operators("addmm baddbmm addmv"), *ACCUMULATING_PRODUCTS])
def _product_and_sum_flops(call: OpCall, output: TensorMetadata) -> int:
    return 2 * output.numel * call.inputs[1].shape[-1]


# Estimates, not measurements: the least depth of a share, and the most of the device that shares fill.
_SPLIT_DEPTH, _SPLIT_BUSY = 2048, 0.5
# In half precision with rows that are no multiple of 16 bytes, as for 50,257 logits: 100 to 135 TFLOP/s.
_MISALIGNED_SHARE = 0.17


@entry(WORK, [*MATRIX_PRODUCTS, *ACCUMULATING_PRODUCTS])
def _product_seconds(call: OpCall, output: TensorMetadata, rates: Rates, flops: int, moving: float) -> float:
    columns = output.shape[-1] if output.ndim else 1
    batched = sum(tensor.ndim > 2 for tensor in call.inputs) > 1
    rows = output.shape[-2] if batched else output.numel // max(columns, 1)
    matrices, depth = output.numel // max(rows * columns, 1), flops / max(2 * output.numel, 1)
    busy = rates.busy_share(matrices, rows, columns)
    if output.device.type == "cuda" and matrices == 1:
        # cuBLAS shares a long inner axis, such as that of a weight's gradient, among idle multiprocessors.
        busy = max(busy, min(busy * depth / _SPLIT_DEPTH, _SPLIT_BUSY))
    # A short inner axis leaves little work to hide each tile's loads and stores behind.
    rate = peak_flops(rates, call.inputs[-1], "matmul") * busy * max(depth, 1) / (depth + rates.tile / 4)
    matrices_of = (*call.inputs[-2:], output)
    if output.device.type == "cuda" and any(_is_misaligned(call, each) for each in matrices_of):
        rate *= _MISALIGNED_SHARE
    return math.hypot(flops / rate, moving)


def _is_misaligned(call: OpCall, matrix: TensorMetadata) -> bool:
    """By where its lines start, or by their length. Our own products cut padded lines to suit."""
    dims = zip(matrix.shape[-2:], matrix.stride[-2:], strict=True)
    is_cut = call.op.namespace == "snugfit" or matrix.ndim < 2
    counts = (step if step > 1 else 0 if is_cut or not step else size for size, step in dims if size > 1)
    return matrix.dtype in HALF and any(count % 8 for count in counts)


@entry(TEMPORARIES, ACCUMULATING_PRODUCTS)
def _accumulating_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    total, left, right = call.inputs
    if left.dtype == total.dtype or cublas_widens(left.dtype, total.device.type):
        return gemm_temporaries(call.inputs, total)
    return [widening_workspace(left.shape, right.shape, total.device.type)]


def _as_matrix(tensor: TensorMetadata) -> TensorMetadata | None:
    """The tensor with its leading dimensions merged; None if that takes a copy."""
    leading = [
        (size, step) for size, step in zip(tensor.shape[:-1], tensor.stride[:-1], strict=True) if size != 1
    ]
    if any(outer[1] != inner[0] * inner[1] for outer, inner in pairwise(leading)):
        return None
    shape, down = (math.prod(tensor.shape[:-1]), tensor.shape[-1]), leading[-1][1] if leading else 1
    return tensor._replace(shape=shape, stride=(down, tensor.stride[-1]))


@entry(TEMPORARIES, "mm bmm addmm baddbmm mv addmv dot vdot")
def _product_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    return gemm_temporaries(call.inputs[-2:], outputs[0])


@entry(TEMPORARIES, [torch.ops.snugfit.padded_linear.default])
def _padded_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    summing = padded_linear_workspace(call.inputs[0], outputs[0])
    return [*(_linear_temporaries(call, outputs) or ()), *summing]


@entry(TEMPORARIES, "matmul.default linear.default")
def _linear_temporaries(call: OpCall, outputs: Outputs) -> list[int] | None:
    source, weight = call.inputs[:2]
    if source.ndim == 2 and weight.ndim > 2:
        # A matrix that learns multiplies the whole batch at once, transposed; the result is then copied.
        return [*perhaps([weight.nbytes, outputs[0].nbytes]), *gemm_temporaries([source], outputs[0])]
    if weight.ndim == 3 and source.ndim == 3 and 1 in (weight.shape[0], source.shape[0]):
        # A batch of one may be folded away, or be expanded and then copied.
        whole = [outputs[0].shape[0] * each.nbytes // max(each.shape[0], 1) for each in call.inputs]
        if not all(map(is_contiguous, call.inputs)):
            return [*perhaps(whole), *gemm_temporaries([source, weight], outputs[0])]
    if weight.ndim != 2:
        return None
    matrix = _as_matrix(source)
    # With a bias, or a weight that requires a gradient, any input with gaps is copied.
    if matrix is None or (source.ndim > 2 and not is_contiguous(source)):
        dense = source._replace(shape=(1, source.shape[-1]), stride=(source.shape[-1], 1))
        return [Perhaps(source.nbytes), *gemm_temporaries([dense, weight], outputs[0])]
    return gemm_temporaries([matrix, weight], outputs[0])


def repeated_weight_bytes(call: OpCall) -> int:
    """What a product with a frozen weight takes besides.

    Unless the input is contiguous, such a weight is expanded for a batched product, which may be copied.
    """
    if call.op not in (torch.ops.aten.linear.default, torch.ops.aten.matmul.default):
        return 0
    source, weight = call.inputs[:2]
    batched = source.ndim > 2 and weight.ndim == 2 and not is_contiguous(source)
    is_copied = source.dtype in HALF if source.device.type == "cpu" else not blas_reads(weight)
    return math.prod(source.shape[:-2]) * weight.nbytes * (batched and is_copied)


def is_plain_product(site: Site, matrices: Sequence[TensorMetadata]) -> bool:
    real = all(each.numel and each.dtype.is_floating_point for each in site.call.inputs)
    return site.form is not Form.EAGER and real and all(each.ndim > 1 for each in matrices)


def with_gradients(site: Site, gradients: Callable[[fx.Node], Gradients]) -> Linearised:
    def pull_back(cotangents: Gradients) -> Gradients:
        return [None] * len(site.wanted) if cotangents[0] is None else gradients(cotangents[0])

    return Linearised(site.forward(), pull_back)


@derivative("linear.default")
def _linear_derivative(site: Site) -> Linearised | None:
    emit, (source, weight, *bias) = site.emit, site.inputs
    if not is_plain_product(site, site.call.inputs[:2]) or emit.value(weight).ndim != 2:
        return None

    def gradients(cotangent: fx.Node) -> Gradients:
        biases = [summed_to(emit, cotangent, emit.value(each)) if site.wanted[2] else None for each in bias]
        first, second = _of_product(emit, source, emit.transpose(weight), cotangent, site.wanted[:2])
        return [first, second and emit.transpose(second), *biases]

    return with_gradients(site, gradients)


@derivative("matmul.default mm.default bmm.default")
def _matmul_derivative(site: Site) -> Linearised | None:
    left, right = site.inputs
    if not is_plain_product(site, site.call.inputs):
        return None
    return with_gradients(site, lambda cotangent: _of_product(site.emit, left, right, cotangent, site.wanted))


@derivative("addmm.default baddbmm.default")
def _addmm_derivative(site: Site) -> Linearised | None:
    emit, (addend, left, right) = site.emit, site.inputs
    if not is_plain_product(site, ()):
        return None

    def scaled(node: fx.Node | None, name: str) -> fx.Node | None:
        factor = site.call[name]
        return node if node is None or factor == 1 else emit.one(aten.mul.Tensor, node, factor)

    def gradients(cotangent: fx.Node) -> Gradients:
        first = scaled(summed_to(emit, cotangent, emit.value(addend)) if site.wanted[0] else None, "beta")
        others = _of_product(emit, left, right, cotangent, site.wanted[1:])
        return [first, *(scaled(each, "alpha") for each in others)]

    return with_gradients(site, gradients)


def _of_product(
    emit: Emitter, left: fx.Node, right: fx.Node, cotangent: fx.Node, wanted: Sequence[bool]
) -> tuple[fx.Node | None, fx.Node | None]:
    source, weight = emit.value(left), emit.value(right)
    if weight.ndim > 2 or source.ndim == 2:
        second = _product(emit, emit.transpose(left), cotangent, weight) if wanted[1] else None
        return _product(emit, cotangent, emit.transpose(right), source) if wanted[0] else None, second
    order = _order_of_rows([emit.value(cotangent), *[source] * wanted[1]])

    def as_matrix(node: fx.Node) -> fx.Node:
        width = emit.value(node).shape[-1]
        return emit.reshape(emit.permute(node, order), [math.prod(source.shape[:-1]), width])

    rows = as_matrix(cotangent)
    second = _product(emit, emit.transpose(as_matrix(left)), rows, weight) if wanted[1] else None
    if not wanted[0]:
        return None, second
    first = emit.reshape(emit(aten.mm.default, rows, emit.transpose(right)), [source.shape[d] for d in order])
    return emit.permute(first, [order.index(dim) for dim in range(source.ndim)]), second


def _order_of_rows(tensors: Sequence[TensorMetadata]) -> list[int]:
    """Rows may be summed in any order. This is the one in which the fewest bytes are copied to merge them."""
    *leading, last = range(tensors[0].ndim)

    def copied(order: list[int]) -> int:
        return sum(
            each.nbytes
            for each in tensors
            if any(
                each.stride[outer] != each.stride[inner] * each.shape[inner]
                for outer, inner in pairwise(dim for dim in order if each.shape[dim] > 1)
            )
        )

    orders = [leading, *([dim for dim in memory_order(each) if dim != last] for each in tensors)]
    return [*min(orders, key=copied), last]


def _product(emit: Emitter, left: fx.Node, right: fx.Node, like: TensorMetadata) -> fx.Node:
    """`left @ right`, summed to the shape of `like`, and by columns if that is."""
    if like.stride[-2] == 1 < like.stride[-1]:
        *batch, rows, columns = like.shape
        turned = like._replace(shape=(*batch, columns, rows), stride=dense_strides((*batch, columns, rows)))
        return emit.transpose(_product(emit, emit.transpose(right), emit.transpose(left), turned))
    first, second = emit.value(left), emit.value(right)
    batch = list(common_shape(first.shape[:-2], second.shape[:-2]))
    own = [1] * (len(batch) + 2 - like.ndim) + list(like.shape[:-2])
    shared = [dim for dim, size in enumerate(batch) if own[dim] != size]
    unsummed = math.prod(batch) * math.prod(like.shape[-2:])
    if shared and first.shape[:-2] == second.shape[:-2] and unsummed > first.numel + second.numel:
        kept, depth = [dim for dim in range(len(batch)) if dim not in shared], len(batch)

        def merged(node: fx.Node) -> fx.Node:
            """The shared dimensions join the inner one, which is second to last."""
            shape = emit.value(node).shape
            inner = math.prod(shape[dim] for dim in (*shared, depth))
            moved = emit.permute(node, [*kept, *shared, depth, depth + 1])
            return emit.reshape(moved, [*(shape[dim] for dim in kept), inner, shape[-1]])

        product = emit(aten.matmul.default, emit.transpose(merged(emit.transpose(left))), merged(right))
        return emit.reshape(product, like.shape)
    return summed_to(emit, emit(aten.matmul.default if batch else aten.mm.default, left, right), like)
