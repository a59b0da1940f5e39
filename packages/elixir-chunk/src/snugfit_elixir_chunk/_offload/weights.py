"""Describes a model's weights for planning, and refuses those that cannot be offloaded."""

from collections import defaultdict
from itertools import combinations

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import dispatches_itself, has_running_statistics, storage_id
from snugfit.internal.memory import step_memory
from snugfit_elixir_chunk._layout import Kind, WeightSpec
from snugfit_elixir_chunk._offload.holdings import Holdings, in_memory_order, is_wrapper
from snugfit_elixir_chunk._runtime.own_steps import check_separable
from snugfit_elixir_chunk._runtime.rules import rule_for
from snugfit_elixir_chunk._runtime.tensors import OffloadedTensor


def describe_weights(
    model: nn.Module,
    held: Holdings,
    optimizer: torch.optim.Optimizer | None,
    dtype: torch.dtype | None,
    device: torch.device,
) -> tuple[list[WeightSpec], set[str]]:
    """With the names of the optimizer's own state that stays on the CPU. Refuses what cannot be offloaded."""
    _check(model, held, optimizer is not None)
    groups = {
        id(each): at
        for at, group in enumerate(optimizer.param_groups if optimizer else ())
        for each in group["params"]
    }
    rule, own_steps, on_cpu = optimizer and rule_for(optimizer), {}, set[str]()
    rows = max(map(rule.state, optimizer.param_groups), key=len) if optimizer and rule else ()
    if optimizer and not rule:
        on_cpu = check_separable(optimizer, device)
        own_steps = step_memory(optimizer, dtype if dtype is torch.float64 else torch.float32)
        if any(each.hidden_bytes for each in own_steps.values()):
            name = type(optimizer).__name__
            raise SnugfitError(f"{name} cannot be offloaded: it keeps tensors outside its `state`.")
    norms = (each for each in model.modules() if has_running_statistics(each))
    kept = {id(each) for norm in norms for each in norm.parameters()}
    specs = []
    for name, parameter in held.weights.items():
        is_packed, own = name in held.packed or name in held.parts, parameter.dtype
        is_cast = parameter.is_floating_point() and own.itemsize > 1 and not is_packed
        if dtype and is_cast and (id(parameter) not in kept or dtype.itemsize >= 4):
            own = dtype
        own = held.casts.get(name, own)
        has_gradient = optimizer is not None and parameter.requires_grad and not is_packed
        group = groups.get(id(parameter)) if has_gradient else None
        state = None if group is None else ("master",) * (own.itemsize < 4) + rows
        specs.append(
            WeightSpec(
                name,
                tuple(in_memory_order(parameter)[0].shape if name in held.parts else parameter.shape),
                Kind(own, has_gradient, state),
                group,
                own_steps.get(id(parameter)),
            )
        )
    return specs, on_cpu


def check_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    if strangers := len(trained - set(map(id, model.parameters()))):
        raise SnugfitError(
            f"The optimizer has {strangers} parameters that are not the model's. Make them attributes of the "
            "model, or give them an optimizer of their own."
        )


def _check(model: nn.Module, held: Holdings, trains: bool) -> None:
    if not held.parameters:
        raise SnugfitError("The model has no parameters to offload.")
    if any(
        isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel) for each in model.modules()
    ):
        raise SnugfitError(
            "snugfit.offload is data parallel itself. Give it the model without DataParallel around it."
        )
    for name, reason in held.refusals.items():
        raise SnugfitError(f"{name!r} cannot be offloaded. {reason}")
    for name, each in held.weights.items():
        if isinstance(each, OffloadedTensor):
            raise SnugfitError(f"{name!r} is offloaded already.")
        if nn.parameter.is_lazy(each):
            raise SnugfitError(f"{name!r} has no shape yet. Call the model once before it is offloaded.")
        is_known = type(each) is nn.Parameter or (
            (name in held.packed or name in held.parts) and not dispatches_itself(type(each))
        )
        if not is_known or each.layout is not torch.strided or each.is_complex() or each.is_quantized:
            advice = " A library's own kind of weight needs a plugin, such as snugfit-bitsandbytes."
            raise SnugfitError(
                f"{name!r} cannot be offloaded: it is a {type(each).__name__} of {each.dtype}, {each.layout}."
                + advice * (not is_known)
            )
        if each.is_meta and (name in held.packed or name in held.parts):
            raise SnugfitError(f"{name!r} is quantised and on the meta device. Load the model on the CPU.")
    for name in sorted(held.packed) if trains else ():
        if (each := held.parameters[name]).requires_grad:
            raise SnugfitError(
                f"{name!r} cannot be offloaded: it is a {type(each).__name__} that is trained. Freeze it."
            )
    check_sharing(model)


def check_sharing(model: nn.Module) -> None:
    """Weights that are made or stored one by one would no longer see each other's writes."""
    parameters = {name: each for name, each in model.named_parameters() if not is_wrapper(each)}
    spans = defaultdict(list)
    # The hooks of `spectral_norm` and `prune` make `weight` anew from `weight_orig` in each call.
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is torch.Tensor and not hasattr(module, f"{name}_orig")
    }
    for name, each in (*parameters.items(), *model.named_buffers(), *attributes.items()):
        if each.layout is torch.strided and each.numel():
            start = each.storage_offset() * each.dtype.itemsize
            length = 1 + sum(
                (size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True)
            )
            spans[storage_id(each)].append((start, start + length * each.dtype.itemsize, name))
    for found in (each for each in spans.values() if len(each) > 1):
        for (_, stop, one), (start, _, other) in combinations(sorted(found), 2):
            if start < stop and (one in parameters or other in parameters):
                raise SnugfitError(
                    f"{one!r} and {other!r} share memory. To tie them, make them one Parameter."
                )
