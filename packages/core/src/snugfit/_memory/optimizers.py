"""An optimizer's memory. The size of its state is found by taking one step on stand-ins for the weights."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from snugfit._errors import SnugfitError
from snugfit._hardware.devices import hardware
from snugfit._memory.timeline import Timeline, Use
from snugfit._operators.values import TensorMetadata, instances
from snugfit._torch_private import unobserved

OptimizerLike = Optimizer | Callable[..., Optimizer]
Make = Callable[[torch.nn.Parameter], Optimizer]
Kind = tuple[tuple[int, ...], torch.dtype]
# These choose kernels that the meta device lacks, and leave the state's size as it is.
_PLAIN = {"fused": False, "foreach": False, "capturable": False}


def state_bytes(optimizer: OptimizerLike, weights: Sequence[TensorMetadata]) -> int:
    """An instance has its own weights. A class, or a function of the parameters, is given `weights`."""
    if not isinstance(optimizer, Optimizer) and not callable(optimizer):
        raise TypeError(
            "optimizer must be a torch.optim optimizer or its class, such as torch.optim.AdamW, "
            f"but got {optimizer!r}."
        )
    with unobserved(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        return sum(
            count * _after_a_step(make, kind)
            for make, kinds in _groups(optimizer, weights)
            for kind, count in Counter(kinds).items()
        )


def _groups(optimizer: OptimizerLike, weights: Sequence[TensorMetadata]) -> Iterator[tuple[Make, list[Kind]]]:
    if not isinstance(optimizer, Optimizer):
        yield (lambda weight: optimizer([weight])), [(each.shape, each.dtype) for each in weights]
        return
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {
        name: value for name, value in optimizer.defaults.items() if name in accepted and name not in _PLAIN
    }
    for group in optimizer.param_groups:

        def make(weight: torch.nn.Parameter, group: dict[str, Any] = group) -> Optimizer:
            own = {name: value for name, value in group.items() if name not in (*_PLAIN, "param_names")}
            return type(optimizer)([{**own, "params": [weight]}], **settings)

        yield make, [(tuple(each.shape), each.dtype) for each in group["params"] if each.requires_grad]


def _after_a_step(make: Make, kind: Kind) -> int:
    """On the meta device; for an optimizer that reads values, on the CPU, one weight at a time."""
    for device in ("meta", "cpu"):
        weight = torch.nn.Parameter(torch.ones(kind[0], dtype=kind[1], device=device))
        weight.grad = torch.ones_like(weight)
        try:
            optimizer = make(weight)
            for group in optimizer.param_groups:
                group.update({name: value for name, value in _PLAIN.items() if name in group})
            optimizer.step()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            continue
        return sum(
            each.nbytes
            for each in instances(list(optimizer.state.values()), torch.Tensor)
            if each.ndim or not weight.ndim
        )
    raise SnugfitError(f"The optimizer's state cannot be estimated, as a plain step() fails with {cause}")


def with_update(
    call: Timeline, gradients: Sequence[int], device: torch.device, has_temporaries: bool
) -> Timeline:
    """`call`, and then the optimizer's step. `gradients` are the sizes of the weights', in its order."""
    temporaries = hardware(device).update_bytes(gradients) * has_temporaries
    return call.then(
        Timeline().beside({Use.GRADIENTS: sum(gradients), Use.OPTIMIZER_TEMPORARIES: temporaries})
    )
