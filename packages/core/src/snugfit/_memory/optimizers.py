"""An optimizer's memory, found by taking one step on stand-ins for the weights."""

import copy
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from snugfit._errors import SnugfitError
from snugfit._hardware.devices import hardware
from snugfit._memory.timeline import Timeline, Use
from snugfit._operators.values import TensorMetadata, instances
from snugfit._torch_private import DispatchMode, storage_id, unobserved

OptimizerLike = Optimizer | Callable[..., Optimizer]
# These choose kernels that the meta device lacks, and leave the state's size as it is.
_PLAIN = {"fused": False, "foreach": False, "capturable": False}
# No more than a number, or a table of 256 codes that all weights share.
_COUNTER_BYTES = 1024
# A step that reads a few norms, as Adafactor's does, is told that they are 1. On the CPU it would take
# gigabytes for an embedding. One that reads more may be iterating until they are small.
_MOST_READS = 8


class StepMemory(NamedTuple):
    """Of one weight."""

    state_bytes: int
    temporary_bytes: int
    hidden_bytes: int
    """How much of the state is not in `optimizer.state`, as in an optimizer that wraps another."""


def state_bytes(optimizer: OptimizerLike, weights: Sequence[TensorMetadata]) -> int:
    """An instance has its own weights. A class, or a function of the parameters, is given `weights`."""
    if isinstance(optimizer, Optimizer):
        return sum(each.state_bytes for each in step_memory(optimizer).values())
    if not callable(optimizer):
        raise TypeError(
            "optimizer must be a torch.optim optimizer or its class, such as torch.optim.AdamW, "
            f"but got {optimizer!r}."
        )
    measured = cache(partial(weight_memory, optimizer))
    return sum(measured(each.shape, each.dtype).state_bytes for each in weights)


def weight_memory(make: Callable[..., Optimizer], shape: Sequence[int], dtype: torch.dtype) -> StepMemory:
    """Of one such weight, in the optimizer that `make` gives for a list of weights."""
    return _measured(lambda weight: make([weight]), shape, dtype)


def step_memory(optimizer: Optimizer, least_dtype: torch.dtype = torch.bool) -> dict[int, StepMemory]:
    """By the `id` of each weight that it trains, were that at least as wide as `least_dtype`."""

    def with_only(chosen: torch.Tensor, weight: Parameter) -> Optimizer:
        return replica(optimizer, lambda each: weight if each is chosen else Parameter(weight.new_empty(0)))

    found, kinds = {}, dict[object, StepMemory]()
    for at, group in enumerate(optimizer.param_groups):
        for each in (each for each in group["params"] if each.requires_grad):
            kind = tuple(each.shape), torch.promote_types(each.dtype, least_dtype)
            if (at, kind) not in kinds:
                kinds[at, kind] = _measured(partial(with_only, each), *kind)
            found[id(each)] = kinds[at, kind]
    return found


def replica(optimizer: Optimizer, stand_in: Callable[[torch.Tensor], Parameter]) -> Optimizer:
    """One with the same settings, for other weights. It has no hooks, and has taken no step."""
    memo: dict[int, Any] = {}
    for weight in (each for group in optimizer.param_groups for each in group["params"]):
        vars(memo.setdefault(id(weight), stand_in(weight))).update(vars(weight))
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}  # A scheduler wraps it.
    own |= {name: OrderedDict() for name in own if name.endswith("_hooks")} | {"state": defaultdict(dict)}
    made = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(made).update(copy.deepcopy(own, memo))
    for weight, state in optimizer.state.items():
        # Some make their state in the constructor. State of any other shape is left to the first step.
        if id(weight) in memo and all(_is_like(each, weight) for each in state.values()):
            like = memo[id(weight)]
            made.state[like] = {k: torch.zeros_like(like) if v.ndim else v * 0 for k, v in state.items()}
    return made


def _is_like(value: Any, weight: torch.Tensor) -> bool:
    is_plain = type(value) is torch.Tensor and value.is_floating_point()
    return is_plain and (value.shape == weight.shape or (value.is_cpu and not value.ndim))


def _measured(make: Callable[[Parameter], Optimizer], shape: Sequence[int], dtype: torch.dtype) -> StepMemory:
    """On the meta device; for an optimizer that reads values, on the CPU."""
    for device in ("meta", "cpu"):
        with unobserved(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            weight, allocations = Parameter(torch.ones(shape, dtype=dtype, device=device)), _Allocations()
            weight.grad = torch.ones_like(weight)
            name = "The optimizer"
            try:
                name = type(optimizer := make(weight)).__name__
                for group in optimizer.param_groups:
                    group.update({name: value for name, value in _PLAIN.items() if name in group})
                with torch.compiler.set_stance("force_eager"), DispatchMode(allocations.run):
                    optimizer.step()
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                continue
        tensors, kept = list(plain_tensors(list(optimizer.state.values()))), allocations.live
        known = set(map(storage_id, [*tensors, *instances([weight, weight.grad], torch.Tensor)]))
        hidden = sum(size for key, size in kept.items() if key not in known and size > _COUNTER_BYTES)
        state = sum(each.nbytes for each in tensors if each.ndim or not weight.ndim)
        return StepMemory(state + hidden, allocations.peak_bytes - sum(kept.values()), hidden)
    raise SnugfitError(f"{name}'s state cannot be estimated, as a plain step() fails with {cause}")


def plain_tensors(values: Any) -> Iterator[torch.Tensor]:
    """Those with memory: low-bit weights and state are wrappers around their codes and scales."""
    for each in instances(values, torch.Tensor):
        names = each.__tensor_flatten__()[0] if hasattr(each, "__tensor_flatten__") else None
        yield from [each] if names is None else plain_tensors([getattr(each, name) for name in names])


class _Allocations:
    def __init__(self) -> None:
        self.live, self.peak_bytes, self._reads = dict[int, int](), 0, 0

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_read = op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta
        if is_read and args[0].is_floating_point() and self._reads < _MOST_READS:
            self._reads += 1
            return 1.0
        result, given = op(*args, **kwargs), set(map(storage_id, plain_tensors((args, kwargs))))
        for tensor in plain_tensors(result):
            if (key := storage_id(tensor)) not in given and key not in self.live:
                self.live[key] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self.live.pop, key, None)
        self.peak_bytes = max(self.peak_bytes, sum(self.live.values()))
        return result


def is_fused(optimizer: Optimizer) -> bool:
    """Its step then makes no temporaries."""
    return all(group.get("fused") for group in optimizer.param_groups)


def with_update(
    call: Timeline, gradients: Sequence[int], device: torch.device, has_temporaries: bool
) -> Timeline:
    """`call`, and then the optimizer's step. `gradients` are the sizes of the weights', in its order."""
    temporaries = hardware(device).update_bytes(gradients) * has_temporaries
    return call.then(
        Timeline().beside({Use.GRADIENTS: sum(gradients), Use.OPTIMIZER_TEMPORARIES: temporaries})
    )


def elementwise_keys(states: Iterable[tuple[torch.Tensor, Mapping[str, Any]]]) -> set[str]:
    """Given weights with their optimizer state. A scalar weight's own would not tell them from a count."""
    pairs = ((weight, each) for weight, state in states if weight.ndim for each in state.items())
    return {key for weight, (key, value) in pairs if getattr(value, "shape", None) == weight.shape}
