# mypy: disable-error-code="untyped-decorator, no-untyped-call"
"""The Triton kernels of `optimizer_step`, for float32 masters.

They are compiled once for each choice of dtypes and of optional tensors. Pieces of a flat buffer start
anywhere, so no pointer is specialised on its alignment: six would make 64 variants.
"""

import triton
import triton.language as tl

_SHARED = ["gradient", "master", "rounded"]


@triton.jit
def _load_gradient(
    gradient: tl.tensor, inside: tl.tensor, scale: tl.tensor, weights: tl.tensor, penalty: tl.tensor
) -> tl.tensor:
    scaled = tl.load(gradient, inside).to(tl.float32) * scale
    return tl.where(penalty != 0, scaled + penalty * weights, scaled)  # 0 times an infinite weight is NaN


@triton.jit(
    do_not_specialize=["length"],
    do_not_specialize_on_alignment=[*_SHARED, "exp_avg", "exp_avg_sq", "max_exp_avg_sq"],
)
def adam_kernel(
    gradient: tl.tensor,
    master: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    max_exp_avg_sq: tl.tensor,
    rounded: tl.tensor,
    length: tl.int64,
    scale: tl.tensor,
    penalty: tl.tensor,
    shrinkage: tl.tensor,
    beta1: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    root_correction: tl.tensor,
    eps: tl.tensor,
    step_size: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """`rest1` and `rest2` are 1 - beta, which would lose digits if it were formed in float32."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = at < length
    weights = tl.load(master + at, inside)
    slope = _load_gradient(gradient + at, inside, scale, weights, penalty)
    mean = tl.load(exp_avg + at, inside)
    squares = tl.load(exp_avg_sq + at, inside) * beta2 + rest2 * slope * slope
    # As torch.lerp does, from the nearer end.
    mean = tl.where(rest1 < 0.5, mean + rest1 * (slope - mean), slope - beta1 * (slope - mean))
    tl.store(exp_avg + at, mean, inside)
    tl.store(exp_avg_sq + at, squares, inside)
    if max_exp_avg_sq is not None:
        squares = tl.maximum(tl.load(max_exp_avg_sq + at, inside), squares, tl.PropagateNan.ALL)
        tl.store(max_exp_avg_sq + at, squares, inside)
    denominator = tl.div_rn(tl.sqrt_rn(squares), root_correction) + eps
    weights = weights * shrinkage - tl.div_rn(step_size * mean, denominator)
    tl.store(master + at, weights, inside)
    if rounded is not None:
        tl.store(rounded + at, weights, inside)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=[*_SHARED, "momentum_buffer"])
def sgd_kernel(
    gradient: tl.tensor,
    master: tl.tensor,
    momentum_buffer: tl.tensor,
    rounded: tl.tensor,
    length: tl.int64,
    scale: tl.tensor,
    penalty: tl.tensor,
    momentum: tl.tensor,
    undamped: tl.tensor,
    lr: tl.tensor,
    first: tl.tensor,
    nesterov: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = at < length
    weights = tl.load(master + at, inside)
    slope = _load_gradient(gradient + at, inside, scale, weights, penalty)
    if momentum_buffer is not None:
        velocity = tl.load(momentum_buffer + at, inside) * momentum + undamped * slope
        velocity = tl.where(first != 0, slope, velocity)
        tl.store(momentum_buffer + at, velocity, inside)
        slope = tl.where(nesterov != 0, slope + momentum * velocity, velocity)
    weights -= lr * slope
    tl.store(master + at, weights, inside)
    if rounded is not None:
        tl.store(rounded + at, weights, inside)
