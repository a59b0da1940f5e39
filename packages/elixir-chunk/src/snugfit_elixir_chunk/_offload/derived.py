"""The weight that `nn.utils.weight_norm`, `spectral_norm` or `prune` makes anew before each call.

They leave it in an attribute, so a whole model's worth would stay on the device. Here it goes when its
module's call ends, and is made again for whoever reads it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from snugfit_elixir_chunk._torch_private import weight_makers


def take_derived(
    model: nn.Module, changes: ExitStack
) -> Iterator[tuple[nn.Module, str, Callable[[], torch.Tensor]]]:
    """Removes each such attribute, until `changes` is closed. It gives the way to make it, too."""
    for module in model.modules():
        for name, make in weight_makers(module).items():
            if name in vars(module):
                changes.callback(vars(module).__setitem__, name, vars(module).pop(name))
                yield module, name, functools.partial(make, module)


def derive_on_demand(model: nn.Module, changes: ExitStack) -> None:
    for module in dict.fromkeys(each for each, _, _ in take_derived(model, changes)):
        changes.callback(setattr, module, "__class__", type(module))
        module.__class__ = _on_demand(type(module))  # type: ignore[arg-type]
        changes.callback(module.register_forward_hook(_drop, always_call=True).remove)


def _drop(module: nn.Module, args: Any, result: Any) -> None:
    for name in weight_makers(module):
        vars(module).pop(name, None)


@functools.cache
def _on_demand(cls: Any) -> type[nn.Module]:
    def read(module: nn.Module, name: str) -> Any:
        try:
            return cls.__getattr__(module, name)
        except AttributeError:
            if name.startswith("_") or name not in (makers := weight_makers(module)):
                raise
        return makers[name](module)

    def delete(module: nn.Module, name: str) -> None:
        """`remove_weight_norm` and its kind expect to find it."""
        if name in vars(module) or name not in weight_makers(module):
            cls.__delattr__(module, name)

    return type(cls.__name__, (cls,), {"__module__": __name__, "__getattr__": read, "__delattr__": delete})
