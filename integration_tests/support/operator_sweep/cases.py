"""A call of one ATen operator, in a form that can be stored, and built again on any device."""

import math
from dataclasses import dataclass, replace

import torch

from snugfit._operators.values import instances, substitute

LAYOUTS = ("contiguous", "transposed", "first transposed", "stepped", "cropped", "expanded", "channels last")


def operator_named(name):
    """None where this version of torch has no such operator."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)


@dataclass(frozen=True)
class Operand:
    """`seed` is repeated up to `shape`, which keeps indices in range and values in an operator's domain."""

    seed: torch.Tensor
    shape: tuple[int, ...]
    expanded: tuple[int, ...] = ()
    """The dimensions that have a stride of 0 in every layout."""

    def __reduce__(self):
        """Unpickling a tensor takes a millisecond, and an array next to nothing."""
        return _from_array, (self.seed.numpy(), self.shape, self.expanded)

    def on_meta(self):
        return torch.empty(self.shape, dtype=self.seed.dtype, device="meta")

    def tensor(self, device):
        shape = [1 if dim in self.expanded else size for dim, size in enumerate(self.shape)]
        times = [math.ceil(size / max(own, 1)) for size, own in zip(shape, self.seed.shape, strict=True)]
        tiled = self.seed.to(device).repeat(times)[tuple(map(slice, shape))]
        return tiled.clone(memory_format=torch.contiguous_format).expand(self.shape)


def _from_array(seed, shape, expanded):
    return Operand(torch.from_numpy(seed), shape, expanded)


@dataclass(frozen=True)
class Case:
    operator: str
    args: tuple
    kwargs: dict
    dtype: str = "float32"
    """What the float32 operands become. "mixed" makes only the first of them bfloat16."""
    layout: str = "contiguous"
    loss: str | None = None
    """For a training step: "sum", whose cotangent is expanded, or "weighted", whose cotangent is dense."""
    deterministic: bool = False

    @property
    def operands(self):
        return list(instances((self.args, self.kwargs), Operand))

    def arguments(self, device):
        """Real tensors, as `(args, kwargs)`."""
        first = self.operands[0] if self.operands else None
        is_written = operator_named(self.operator)._schema.is_mutable

        def build(value):
            if isinstance(value, torch.device):
                return torch.device(device)
            tensor = value.tensor(device)
            if _needs_full_rank(self.operator, tensor):
                tensor = tensor + 10 * tensor.shape[-1] * torch.eye(tensor.shape[-1], device=device)
            if value.expanded:
                return _converted(value.tensor(device)[tuple(_ones(value))], self.dtype).expand(value.shape)
            if self.dtype != "mixed" or value is first:
                tensor = _converted(tensor, self.dtype)
            # CUDA asserts that the repeats add up to the size that is given.
            must_differ = is_written if value is first else "repeat_interleave" in self.operator
            if must_differ and self.layout == "expanded":
                return tensor
            return _laid_out(tensor, self.layout) if value is first or "first" not in self.layout else tensor

        return substitute((self.args, self.kwargs), (Operand, torch.device), build)

    def variant(self, dtype, layout, loss=None):
        return replace(self, dtype=dtype, layout=layout, loss=loss)


def is_linear_algebra(name):
    words = ("linalg_", "cholesky", "solve", "inverse", "logdet", "svd", "lu_", "matrix_", "qr")
    return any(word in name for word in words) and not any(word in name for word in ("_norm", "cross", "dot"))


def _needs_full_rank(name, tensor):
    """A matrix of repeated blocks is singular."""
    is_square = tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2]
    return is_square and tensor.is_floating_point() and is_linear_algebra(name)


def _ones(operand):
    return [slice(1 if dim in operand.expanded else None) for dim in range(len(operand.shape))]


def _converted(tensor, name):
    if tensor.dtype != torch.float32:
        return tensor
    dtype = getattr(torch, "bfloat16" if name == "mixed" else name)
    return (tensor.abs() + 1 if dtype == torch.int64 else tensor).to(dtype)


def _laid_out(tensor, layout):
    if not tensor.ndim or layout == "contiguous":
        return tensor
    if "transposed" in layout:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "channels last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor
    if layout == "expanded":
        return tensor[:1].expand(tensor.shape)
    width = tensor.shape[-1]
    wider = tensor.new_empty((*tensor.shape[:-1], 2 * width))
    return (wider[..., ::2] if layout == "stepped" else wider[..., :width]).copy_(tensor)


def loss_of(op, args, kwargs, weighted):
    """The forward pass of a training step."""
    if op._schema.is_mutable:  # A leaf cannot be written into.
        args = args[0].clone(), *args[1:]
    results = [each for each in instances(op(*args, **kwargs), torch.Tensor) if each.requires_grad]
    if weighted:
        results = [each * 2 for each in results]
    total = results[0].sum()
    for each in results[1:]:
        total = total + each.sum()
    return total.real if total.is_complex() else total
