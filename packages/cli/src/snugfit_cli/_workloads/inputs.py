"""Inputs for a model, from shapes that the user typed or from a factory's examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from snugfit import SnugfitError
from snugfit.internal.calls import with_leaves
from snugfit.plugin import Call, ModelSource
from snugfit_cli._terminal.shapes import Dims, Input

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_Given = tuple[int | str, Dims, torch.dtype]
UNCHOSEN = 0
"""The default of a size that the user named in a shape."""


def tensors_of(arguments: Arguments) -> list[tuple[int | str, torch.Tensor]]:
    """Each tensor once, with the position or the name of the argument that holds it."""
    call = Call(print, *arguments)
    return list(zip(call._paths, call.tensors, strict=True))


def with_tensors(arguments: Arguments, tensor_for: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    call = with_leaves(Call(print, *arguments), tensor_for)
    return call.args, call.kwargs


def named_axes(shapes: Sequence[Sequence[int]]) -> tuple[list[Dims], dict[str, int]]:
    """Calls the first input's axes dim0, dim1 and so on. Labels and masks follow it where they match it."""
    first = shapes[0] if shapes else ()
    templates = [
        tuple(f"dim{at}" if tuple(first[at : at + 1]) == (size,) else size for at, size in enumerate(shape))
        for shape in shapes
    ]
    return templates, {f"dim{at}": size for at, size in enumerate(first)}


def likely_length(ndim: int, dtype: torch.dtype) -> str | None:
    """The second axis of tokens and of sequences of vectors; otherwise the batch."""
    is_sequence = ndim == 3 or (ndim == 2 and not dtype.is_floating_point)
    return f"dim{int(is_sequence)}" if ndim else None


def shape_of(dims: Dims, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[each] if isinstance(each, str) else each for each in dims)


def with_shapes(source: ModelSource, inputs: Sequence[Input]) -> ModelSource:
    """`source`, called with `inputs`. Names and dtypes that they leave out are those of its own inputs."""
    own = _on_meta(source, source.sizes)
    by_name = dict(own)
    keys = [each.name or (own[at][0] if at < len(own) else at) for at, each in enumerate(inputs)]
    if len({each.name for each in inputs if each.name}) < sum(each.name is not None for each in inputs):
        raise SnugfitError("Two of the --input options have the same name. Give each input once.")
    if len(set(keys)) < len(keys):  # Its own tensors are nested in one argument, so they are no guide.
        keys = [each.name or at for at, each in enumerate(inputs)]
    if own and all(isinstance(key, str) for key in by_name):
        _refuse_positions_after_names(inputs, keys)
    dtypes = [
        getattr(torch, each.dtype) if each.dtype else by_name[key].dtype if key in by_name else torch.float32
        for key, each in zip(keys, inputs, strict=True)
    ]
    given = [(key, each.dims, dtype) for key, each, dtype in zip(keys, inputs, dtypes, strict=True)]
    masks = [each for each in given[1:] if "mask" in str(each[0]) and each[0] not in by_name]
    is_fixed = not any(isinstance(size, str) for each in inputs for size in each.dims)
    sizes = _as_sizes(source, own, [each for each in given if each not in masks]) if is_fixed else None
    if sizes is not None:
        source = replace(source, sizes={**source.sizes, **sizes})
        return _with_masks(source, given[0], masks) if masks else source
    templates: Sequence[Dims] = [each.dims for each in inputs]
    sizes = {size: UNCHOSEN for dims in templates for size in dims if isinstance(size, str)}
    length = next(reversed(sizes), None)
    if not sizes:
        templates, sizes = named_axes([shape_of(dims, {}) for dims in templates])
        length = likely_length(len(templates[0]), dtypes[0])

    def make_inputs(chosen: Mapping[str, int]) -> Arguments:
        made = {
            key: filled(shape_of(dims, chosen), dtype, is_mask="mask" in str(key))
            for key, dims, dtype in zip(keys, templates, dtypes, strict=True)
        }
        args = tuple(each for key, each in made.items() if isinstance(key, int))
        return args, {key: each for key, each in made.items() if isinstance(key, str)}

    caps = {name: most for name, most in source.max_sizes.items() if name in sizes}
    return replace(source, sizes=sizes, make_inputs=make_inputs, length=length, max_sizes=caps)


def _refuse_positions_after_names(inputs: Sequence[Input], keys: Sequence[int | str]) -> None:
    """It would be passed as the first argument, which one of the others already is."""
    late = [key for key in keys if isinstance(key, int)]
    if late and inputs[0].name is None and isinstance(keys[0], str):
        raise SnugfitError(
            f"--input number {late[0] + 1} needs a name, as this model takes its inputs by keyword. "
            "Write it as in attention_mask=1x512:int64."
        )


def _with_masks(source: ModelSource, first: _Given, masks: Sequence[_Given]) -> ModelSource:
    """`source` keeps its inputs, sizes and maxima. A mask follows the `first` input where it matches it."""
    (_, *templates), _ = named_axes([shape_of(dims, {}) for _, dims, _ in (first, *masks)])

    def make_inputs(chosen: Mapping[str, int]) -> Arguments:
        args, kwargs = source.make_inputs(chosen)
        _, axes = named_axes([dict(tensors_of((args, kwargs)))[first[0]].shape])
        added = {
            str(key): filled(shape_of(dims, axes), dtype, is_mask=True)
            for (key, _, dtype), dims in zip(masks, templates, strict=True)
        }
        return args, {**kwargs, **added}

    return replace(source, make_inputs=make_inputs)


def filled(shape: Sequence[int], dtype: torch.dtype, is_mask: bool = False) -> torch.Tensor:
    """Integers are 0 or 1, which index any table. A mask hides nothing."""
    if is_mask or dtype is torch.bool:
        return torch.ones(shape, dtype=dtype)
    return (
        torch.randn(shape, dtype=dtype) if dtype.is_floating_point else torch.randint(2, shape, dtype=dtype)
    )


def _on_meta(source: ModelSource, sizes: Mapping[str, int]) -> list[tuple[int | str, torch.Tensor]]:
    with torch.device("meta"):
        return tensors_of(source.make_inputs(sizes))


def _as_sizes(
    source: ModelSource, own: Sequence[tuple[int | str, torch.Tensor]], given: Sequence[_Given]
) -> dict[str, int] | None:
    """The source's own sizes that give these shapes, if any do. Its values and its maxima then still hold."""
    sizes: dict[str, int] = {}
    for name, default in source.sizes.items():
        grown = dict(_on_meta(source, {**source.sizes, name: default + 1}))
        for key, dims, _ in given:
            before, after = (each[key].shape if key in each else () for each in (dict(own), grown))
            for size, old, new in zip(dims, before, after, strict=False):
                if old != new:
                    sizes.setdefault(name, int(size))
    made = {key: (key, each.shape, each.dtype) for key, each in _on_meta(source, {**source.sizes, **sizes})}
    return sizes if all(made.get(each[0]) == each for each in given) else None
