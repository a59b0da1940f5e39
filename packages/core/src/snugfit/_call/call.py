"""One call: its tensors, and a key for all else in it that could change what the model does."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from snugfit._hardware.settings import Settings
from snugfit._python import objects
from snugfit._torch_private import is_traceable

# An integer this small is taken for a flag or a mode; a larger one may be a length that grows.
_LARGEST_FLAG = 8


class Call:
    """`function(*args, **kwargs)`, not yet made.

    `tensors` lists each tensor in the arguments once, however deeply nested. Two calls with equal `key`
    differ only in the values of those tensors.
    """

    _stays_flat = False
    """Its graph is to have every operator, however many that is."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, tuple(args), dict(kwargs)
        self.tensors: list[torch.Tensor] = []
        self._paths: list[Any] = []
        self._containers: list[Any] = []
        self._foreign: list[Any] = []
        self._sizes: list[int] = []
        self._size_paths: list[tuple[Any, int | None]] = []
        """For each size: its argument, and its dimension if it is a tensor's."""
        self._first_sizes: list[int] = []
        """Where each tensor's shape begins among the sizes."""
        self._shape: list[object] = [_ambient()]
        self._seen: dict[int, int] = {}
        for name, value in (*enumerate(self.args), *self.kwargs.items()):
            self._shape.append(name)
            self._visit(value, name)
        self._family = tuple(self._shape)
        strides = tuple(
            t.stride() if t.layout is torch.strided and not t.is_nested else () for t in self.tensors
        )
        self.key: Hashable = (self._family, tuple(self._sizes), strides)

    def _visit(self, value: Any, path: Any) -> None:
        kind = type(value)
        if kind is int and value > _LARGEST_FLAG:
            self._shape.append(int)
            self._sizes.append(value)
            self._size_paths.append((path, None))
        elif objects.is_scalar(kind):
            self._shape.append((kind, value if kind is str else repr(value)))
        elif id(value) in self._seen and kind is not tuple:
            self._shape.append(("again", self._seen[id(value)]))
        else:
            self._seen[id(value)] = len(self._shape)
            if issubclass(kind, torch.Tensor):
                self._visit_tensor(value, path)
            elif isinstance(value, torch.nn.Module) or objects.base_of(kind) is None:
                # A capture keeps these alive and watches them, so their ids stay their own.
                self._foreign.append(value)
                self._shape.append(("object", id(value)))
            else:
                contents = objects.read(value)
                self._containers.append(value)
                self._shape.append((kind, contents.keys, contents.attributes, len(contents.values)))
                for item in contents.values:
                    self._visit(item, path)

    def _visit_tensor(self, tensor: torch.Tensor, path: Any) -> None:
        shape = () if tensor.is_nested else tensor.shape
        self.tensors.append(tensor)
        self._paths.append(path)
        self._first_sizes.append(len(self._sizes))
        self._sizes.extend(shape)
        self._size_paths += [(path, dim) for dim in range(len(shape))]
        # Lengths 0 and 1 take other paths through both models and operators.
        dense = tensor.layout is torch.strided and tensor.is_contiguous()
        traits = (tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad, dense)
        self._shape.append((type(tensor), *traits, tuple([size if size < 2 else 2 for size in shape])))
        if type(tensor) is torch.Tensor and (attributes := vars(tensor)):
            self._foreign.append(attributes)
            self._shape.append(("object", id(attributes)))
        elif carries_attributes(tensor):
            self._visit(vars(tensor), path)

    def _name_of(self, path: str | int) -> str:
        """Of an argument, as the function calls it."""
        names = () if isinstance(path, str) else _parameter_names(self.function)
        return path if isinstance(path, str) else names[path] if path < len(names) else "argument"

    def _size_names(self) -> list[str]:
        names = {path: self._name_of(path) for path in {path for path, _ in self._size_paths}}
        return [names[path] + ("_value" if dim is None else f"_dim{dim}") for path, dim in self._size_paths]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


def carries_attributes(tensor: torch.Tensor) -> bool:
    """A subclass whose attributes, such as metadata or the tensors that it wraps, are part of its value."""
    cls = type(tensor)
    is_plain = cls is torch.Tensor or issubclass(cls, torch.nn.Parameter | objects.Fetched)
    return not is_plain and is_traceable(cls) and bool(vars(tensor))


def _parameter_names(function: Any) -> list[str]:
    if not inspect.ismethod(function):  # Unwrapped, it would have `self` for its first.
        function = inspect.unwrap(function, stop=inspect.ismethod)
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}.")


def example_call(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    """As users give it: a lone argument needs no tuple."""
    if isinstance(args, Mapping):
        raise TypeError("args takes the positional arguments; pass a dict of named ones as kwargs.")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(
            f"kwargs takes a dict of named arguments, but got {type(kwargs).__name__}. "
            "Put the positional ones in one tuple: (first, second)."
        )
    return Call(function, args if isinstance(args, tuple | list) else (args,), kwargs or {})


def with_leaves(
    call: Call, tensor_for: Callable[[torch.Tensor], Any], size_for: Callable[[int], int] = lambda size: size
) -> Call:
    """The same call on a copy of its containers, with other tensors and lengths, asked for in order."""
    copy = partial(_copied, {id(value): value for value in call._foreign}, tensor_for, size_for)
    args = [copy(value) for value in call.args]
    return Call(call.function, args, {name: copy(value) for name, value in call.kwargs.items()})


def _copied(copies: dict[int, Any], tensor_for: Any, size_for: Any, value: Any) -> Any:
    """As a closure it would refer to itself, and keep the tensors alive until a collection."""
    kind, copy = type(value), partial(_copied, copies, tensor_for, size_for)
    if objects.is_scalar(kind):
        return size_for(value) if kind is int and value > _LARGEST_FLAG else value
    if id(value) in copies and kind is not tuple:
        return copies[id(value)]
    if isinstance(value, torch.Tensor):
        made = copies[id(value)] = tensor_for(value)
        if carries_attributes(value):
            attributes = copy(vars(value))
            if type(made) is type(value) and not vars(made):
                made.__dict__ = attributes
    elif objects.is_immutable(kind):
        contents = objects.read(value)
        contents = contents._replace(values=[copy(item) for item in contents.values])
        copies[id(value)] = objects.create(
            kind, contents.values[: len(contents.values) - len(contents.attributes)]
        )
        objects.write(copies[id(value)], contents)
    else:
        contents, made = objects.read(value), objects.create(kind)
        copies[id(value)] = made
        objects.write(made, contents._replace(values=[copy(item) for item in contents.values]))
    return copies[id(value)]


AMBIENT_NAMES = (
    *("grad mode", "inference mode", "autocast", "autocast"),
    *("the default device", "the current CUDA device", "torch's settings"),
)


def _ambient() -> Hashable:
    """The settings of torch that change which operators run, or what they allocate."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_device(),
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        Settings.now(),
    )
