"""Every use of torch's private interfaces in this package."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

T = TypeVar("T", bound=torch.Tensor)

_C: Any = torch._C
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""Their kernels want the weights in the dtype of the running statistics."""


def without_data(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> T:
    tensor: T = torch.Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def with_class(cls: type[T], plain: torch.Tensor) -> T:
    """In the same memory."""
    return torch.Tensor._make_subclass(cls, plain)


def shell_of(wrapper: T, device: torch.device) -> T:
    """A tensor of the same class and geometry that says it is on `device`. It has no attributes yet."""
    with as_plain_tensors():
        geometry = wrapper.shape, wrapper.stride(), wrapper.storage_offset()
        return torch.Tensor._make_wrapper_subclass(
            type(wrapper), *geometry, dtype=wrapper.dtype, device=device
        )


def with_lazy_bits(tensor: T, like: torch.Tensor) -> T:
    """Marks a new view as conjugated or negated where `like` is. Its values are then read so."""
    if like.is_conj():
        _C._set_conj(tensor, True)
    if like.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def exchange(one: torch.Tensor, other: torch.Tensor) -> None:
    """Each object becomes the other tensor, but keeps its attributes. Hooks stay with `one`."""
    with as_plain_tensors():
        hooks = one._backward_hooks, one._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__
    for name, table in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if table is not None:
            setattr(one, name, table)


def post_accumulate_hooks(tensor: torch.Tensor) -> list[Callable[[torch.Tensor], None]]:
    """Those that autograd leaves out when it has no gradient to accumulate."""
    hooks = tensor._post_accumulate_grad_hooks
    return list(hooks.values()) if hooks and not _calls_hooks_with_no_gradient() else []


@functools.cache
def _calls_hooks_with_no_gradient() -> bool:
    calls: list[torch.Tensor] = []
    with torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        leaf.register_post_accumulate_grad_hook(calls.append)
        node = torch.autograd.graph.get_gradient_edge(leaf).node
        node.register_prehook(lambda _: (None,))
        leaf.clone().backward()
    return bool(calls)


def convert(module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `to` does with each parameter, gradient and buffer."""
    module._apply(function)


def weight_makers(module: torch.nn.Module) -> dict[str, Callable[[torch.nn.Module], torch.Tensor]]:
    """By the attribute that a hook of torch's sets before each call. They change nothing."""
    makers: dict[str, Any] = {}
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            makers[hook.name] = hook.compute_weight
        elif isinstance(hook, SpectralNorm):
            makers[hook.name] = functools.partial(hook.compute_weight, do_power_iteration=False)
        elif isinstance(hook, BasePruningMethod):
            makers[hook._tensor_name] = hook.apply_mask
    return makers


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def state_dict_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(one, other))


@functools.cache
def is_pure_view(op: Any) -> bool:
    """Not `reshape`, `to` and their kind, which arrive whole in inference mode and may copy."""
    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return bool(op.is_view) and not composite


def may_alias(op: Any) -> bool:
    """Whether a result can share an operand's memory, even where the schema does not say so."""
    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return bool(op.is_view or composite) or op.namespace != "aten" or "unsafe" in op.__name__


@functools.cache
def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def node_number(node: Any = None) -> int:
    """Autograd numbers the nodes of a thread as it makes them. With no node, the next number."""
    return int(_C._autograd._get_sequence_nr() if node is None else node._sequence_nr())


def as_plain_tensors() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def take_over(optimizer: torch.optim.Optimizer, cls: type) -> None:
    """Makes `optimizer` an instance of `cls`, also for a scheduler that has wrapped its `step`."""
    optimizer.__class__ = cls
    optimizer._patch_step_function()
    unscale_before_step(optimizer)
    vars(optimizer).pop("step", None)
    step_by_class(optimizer)


def step_by_class(optimizer: torch.optim.Optimizer) -> None:
    """Whoever keeps `optimizer.step` from now on, as accelerate does, still reaches it after `take_over`."""
    own, reference = vars(optimizer), weakref.ref(optimizer)
    if "step" in own and not getattr(own["step"], "_wrapped_by_lr_sched", False):
        return

    def step(*args: Any, **kwargs: Any) -> Any:
        found: Any = reference()
        found._opt_called = True  # As a scheduler's own wrapper would.
        if len(args) == 1 and callable(args[0]):
            return _step_with_closure(found, args[0], (), kwargs)
        if kwargs.get("closure") is not None:
            return _step_with_closure(found, kwargs.pop("closure"), args, kwargs)
        return type(found).step(found, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    own["step"] = step


class _StartAgain(Exception):
    pass


def _step_with_closure(optimizer: Any, closure: Callable[[], Any], args: Any, kwargs: Any) -> Any:
    """If the closure's call of the model changes how the optimizer steps, the step starts again."""
    losses: list[Any] = []
    before = type(optimizer), list(optimizer._optimizer_step_pre_hooks)

    def watched() -> Any:
        loss = closure()
        if before != (type(optimizer), list(optimizer._optimizer_step_pre_hooks)):
            losses.append(loss)
            raise _StartAgain
        return loss

    with suppress(_StartAgain):
        return type(optimizer).step(optimizer, *args, closure=watched, **kwargs)
    return type(optimizer).step(
        optimizer, *args, closure=lambda: losses.pop() if losses else closure(), **kwargs
    )


def unscale_before_step(optimizer: torch.optim.Optimizer) -> None:
    """GradScaler would leave that to a fused step."""
    vars(optimizer)["_step_supports_amp_scaling"] = False


def bare_step(cls: Any) -> Callable[[torch.optim.Optimizer], Any]:
    """An optimizer's `step`, without the wrapper that runs its hooks."""
    return cls.step.__wrapped__ if getattr(cls.step, "hooked", False) else cls.step  # type: ignore[no-any-return]


def raw_stream(device: torch.device) -> int:
    """`current_stream` makes an object each time, which was a tenth of a step's Python."""
    return torch._C._cuda_getCurrentRawStream(
        torch.cuda.current_device() if device.index is None else device.index
    )
