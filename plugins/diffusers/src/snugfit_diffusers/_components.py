"""Sends the calls of a pipeline's components to their fitted forms.

The components stay the very objects that they were, as `from_pipe` compares their types, and a pipeline may
share them with others. So, as diffusers' own offloading does, this sets attributes that hide their methods.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit_diffusers._casting import Casts, hooks_of

_REDIRECTED = ("forward", "encode", "decode", "generate", "to")
_HOOK = "_hf_hook"
_ABSENT = object()


def modules_of(pipeline: Any) -> dict[str, nn.Module]:
    return {name: each for name, each in pipeline.components.items() if isinstance(each, nn.Module)}


class Redirect:
    """While it is attached, `module`'s methods are those of `fitted`."""

    def __init__(self, module: nn.Module, fitted: Any, names: tuple[str, ...]) -> None:
        self.module, self.fitted = module, fitted
        self._entries: dict[str, Any] = {name: self._entry(name) for name in names if hasattr(module, name)}
        self._hidden: dict[str, Any] = {}

    def _entry(self, name: str) -> Any:
        @functools.wraps(getattr(self.module, name))
        def entry(*args: Any, **kwargs: Any) -> Any:
            if name not in self._hidden:  # A hook that wrapped it has outlived it.
                return entry.__wrapped__(*args, **kwargs)
            with self._stepping_aside(name):
                result = getattr(self.fitted, name)(*args, **kwargs)
            return self.module if result is self.fitted else result

        return entry

    @contextmanager
    def _stepping_aside(self, method: str) -> Iterator[None]:
        """So the call that is traced is the plain module's."""
        own = vars(self.module)
        now = {name: own.get(name, _ABSENT) for name in self._hidden}
        _set(own, self._hidden)
        try:
            yield
        finally:
            _set(own, now)

    def attach(self) -> None:
        own = vars(self.module)
        for name, entry in self._entries.items():
            now = own.get(name, _ABSENT)
            # diffusers' hooks wrap `forward` as they are added, and put the former one back as they go.
            if inspect.unwrap(now, stop=lambda each, entry=entry: each is entry) is not entry:  # type: ignore[misc]
                self._hidden[name], own[name] = now, entry

    def detach(self) -> None:
        own = vars(self.module)
        _set(own, {name: old for name, old in self._hidden.items() if own.get(name) is self._entries[name]})
        self._hidden = {}


class SharedRedirect(Redirect):
    """Of a module that takes turns with others. It is also the module's hook, in accelerate's sense.

    Any pipeline that has the module reads its device from there, and detaches it to offload in its own way.
    """

    no_grad = False

    def __init__(self, module: nn.Module, models: Mapping[str, Any], name: str, device: torch.device) -> None:
        super().__init__(module, models[name], _REDIRECTED)
        self.execution_device, self._entries[_HOOK], self._models = device, self, models
        self._casts = Casts()

    def attach(self) -> None:
        super().attach()
        self._casts.find([self.module])

    @contextmanager
    def _stepping_aside(self, method: str) -> Iterator[None]:
        with super()._stepping_aside(method), nullcontext() if method == "to" else self._casts.lent():
            yield

    @property
    def is_attached(self) -> bool:
        return vars(self.module).get(_HOOK) is self

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def detach_hook(self, module: nn.Module) -> nn.Module:
        """accelerate then deletes the attribute."""
        self.release()
        vars(module)[_HOOK] = self
        return module

    def release(self) -> None:
        """Leaves the plain module, on the CPU."""
        self.detach()
        self.fitted.cpu()

    def __reduce__(self) -> NoReturn:
        raise SnugfitError(
            "A pipeline that has a device_budget cannot be pickled or copied, nor can its components. Use "
            "save_pretrained() or from_pipe()."
        )


def redirect_of(module: nn.Module) -> SharedRedirect | None:
    hook = vars(module).get(_HOOK)
    return hook if isinstance(hook, SharedRedirect) else None


def other_offloading(pipeline: Any) -> str | None:
    """What places the pipeline's weights already, if anything but snugfit does."""
    for name, module in modules_of(pipeline).items():
        for each in module.modules():
            if hasattr(each, _HOOK) and redirect_of(each) is None:
                return f"its {name} has accelerate's hooks, from a device_map or from CPU offloading"
            if "group_offloading" in hooks_of(each):
                return f"its {name} has group offloading"
    return None


def _set(attributes: dict[str, Any], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = value
