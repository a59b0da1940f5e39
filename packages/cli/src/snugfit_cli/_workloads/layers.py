"""Shortens a model to one layer of each kind, so that tracing it takes no longer for being deep."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from torch import nn

_LEAST_LAYERS = 3


class _Skipped(nn.Module):
    """It returns what the latest layer that ran did, which has the form that the model's loop expects."""

    def __init__(self, layer: nn.Module, latest: list[Any]) -> None:
        super().__init__()
        vars(self).update(_settings(layer), latest=latest)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["latest"][0]


def shorten(model: nn.Module) -> dict[str, int]:
    """In place. For each layer that stays, by its path: how many layers it stands for.

    The first layer stands for itself alone, as its input may need no gradient.
    """
    counts: dict[str, int] = {}
    for path, layers in list(_stacks(model, "")):
        kinds, latest = [None, *_kinds(list(layers))[1:]], list[Any]()
        for at, kind in enumerate(kinds):
            if kinds.index(kind) < at:
                layers[at] = _Skipped(layers[at], latest)
                continue
            counts[f"{path}{at}"] = kinds.count(kind)
            layers[at].register_forward_hook(lambda _, __, out, to=latest: to.insert(0, out))
            layers[at].register_forward_pre_hook(lambda *_, to=latest: to.clear())
        # A tensor that is still held when the call ends would count as one of its results.
        model.register_forward_hook(lambda *_, to=latest: to.clear())
    return counts


def _stacks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.ModuleList]]:
    """The outermost lists of blocks of one class."""
    if isinstance(module, nn.ModuleList) and _is_stack(module) and not _is_deeper_within(module):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _stacks(child, f"{path}{name}.")


def _is_stack(layers: nn.ModuleList) -> bool:
    if len(layers) < _LEAST_LAYERS or len(set(map(type, layers))) > 1 or not list(layers[0].children()):
        return False
    return len({id(next(each.parameters(), None)) for each in layers}) == len(layers)


def _is_deeper_within(stages: nn.ModuleList) -> bool:
    """Three stages of many blocks, as in a UNet, get shorter by their blocks.

    A mixture's experts are a list too, but do not follow one another. Their parts have no parts.
    """
    inner = (each for _, each in _stacks(stages[0], "")) if len(stages) == _LEAST_LAYERS else ()
    return any(len(x) > len(stages) and any(list(part.children()) for part in x[0].children()) for x in inner)


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if isinstance(each, bool | int | float | str)}


def _kinds(layers: Sequence[nn.Module]) -> list[Hashable]:
    """Layers are alike in all but the settings that differ for every one, as an index does."""
    traits = [
        {
            **{(path, name): x for path, part in each.named_modules() for name, x in _settings(part).items()},
            **{(path, ""): type(part) for path, part in each.named_modules()},
            **{(path, ""): (x.shape, x.dtype) for path, x in each.named_parameters()},
        }
        for each in layers
    ]
    values = Counter(key for key, _ in {item for each in traits for item in each.items()})
    own = {key for key, count in values.items() if count == len(layers) and key[1]}
    return [frozenset(item for item in each.items() if item[0] not in own) for each in traits]
