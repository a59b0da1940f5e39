"""The current contents of each recorded storage, and the writing of new ones.

An entry is an attribute of the storage's Python object. Every view finds it, and it dies with the storage.
A recorder keeps the version counters of its tensors at zero, so any other count means a write that it missed.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import tripwires
from snugfit_fx_tracing._lazy.recipes import InitRecipe, InitStep, Span, StorageContents, ViewLayout, made_by

CHANGED = (
    "was written to outside LazyInitContext. Make that change inside `with context:`, or once it is real"
)
UNRECORDED = (
    "was made, copied or converted outside LazyInitContext, or comes from a meta tensor that was. "
    "Do that inside `with context:`, or once the model is real"
)


@dataclass(eq=False)
class Entry:
    contents: StorageContents
    probes: list[torch.Tensor] = field(default_factory=list)
    """Version counters of tensors that `.data =` has put on this storage. They share no counter."""


def entry_of(tensor: torch.Tensor) -> Entry | None:
    return getattr(private.meta_storage(tensor), tripwires.ENTRY, None)


def set_contents(tensor: torch.Tensor, contents: StorageContents) -> None:
    if entry := entry_of(tensor):
        entry.contents = contents
        return
    entry = Entry(contents)
    setattr(private.meta_storage(tensor), tripwires.ENTRY, entry)
    tripwires.hold(truncated_normal)
    weakref.finalize(entry, tripwires.release).atexit = False


def notice_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Contents that were written with no recorder looking become unknown."""
    for tensor in tensors:
        if (entry := entry_of(tensor)) and any(map(private.version, counters := [tensor, *entry.probes])):
            with private.unobserved():
                entry.contents = StorageContents.lost(CHANGED, tensor.untyped_storage().nbytes())
            for counter in counters:
                private.clear_version(counter)


def recipe_of(tensor: torch.Tensor) -> InitRecipe:
    entry, layout = entry_of(tensor), ViewLayout.of(tensor)
    return InitRecipe(
        entry.contents if entry else StorageContents.lost(UNRECORDED, layout.storage_bytes), layout
    )


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    with private.unobserved():
        return recipe_of(tensor)()


def constant(real: torch.Tensor) -> torch.Tensor:
    """A meta tensor whose recipe is a copy of `real`."""
    with private.unobserved():
        kept = real.detach().to("cpu", copy=True)
        recipe = made_by(kept.clone, ViewLayout.of(kept))
        tensor = recipe.layout.on_meta()
    set_contents(tensor, recipe.contents)
    return tensor


def record(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    writes: Mapping[str, bool],
    returned: Iterable[torch.Tensor | None] = (),
    seed: int | None = None,
) -> None:
    """Notes a call. `writes` names the arguments that it writes, with True for those it does not read."""
    returned = list(returned)
    recipes = {name: private.substitute(value, torch.Tensor, _kept) for name, value in arguments.items()}
    read = [recipe for name, recipe in recipes.items() if not writes.get(name)]
    why = next((each.problem for each in private.instances(read, InitRecipe) if each.problem), None)
    targets: dict[int, tuple[torch.Tensor, StorageContents, tuple[Span, ...]]] = {}
    for name, blind in writes.items():
        tensors = private.instances(arguments.get(name), torch.Tensor)
        for tensor, recipe in zip(tensors, private.instances(recipes.get(name), InitRecipe), strict=True):
            before, layout, key = recipe.contents, recipe.layout, id(private.meta_storage(tensor))
            if blind and layout.is_whole and len(tensors) == len(writes) == 1:
                # The steps behind the old contents are dead work.
                before = StorageContents()
                recipes[name] = private.substitute(recipes[name], InitRecipe, _on(before))
            unknown = targets[key][2] if key in targets else before.unknown
            if blind and layout.is_dense:
                unknown = _without(unknown, layout.span)
            targets[key] = tensor, before, unknown
    layouts = tuple(None if tensor is None else ViewLayout.of(tensor) for tensor in returned)
    step = InitStep(function, recipes, tuple(before for _, before, _ in targets.values()), layouts, seed)
    for index, (tensor, before, unknown) in enumerate(targets.values()):
        nbytes = tensor.untyped_storage().nbytes()
        set_contents(
            tensor, StorageContents.lost(why, nbytes) if why else step.output(index, unknown, before.why)
        )
    for index, new in enumerate(returned, len(targets)):
        if new is not None:
            set_contents(
                new, StorageContents.lost(why, new.untyped_storage().nbytes()) if why else step.output(index)
            )


def assign(tensor: torch.Tensor, source: InitRecipe) -> None:
    """Notes `tensor.copy_(source())`, whatever was known of the tensor before."""
    notice_writes([tensor])
    private.clear_version(tensor)
    if source.layout == ViewLayout.of(tensor) and source.layout.is_whole:
        set_contents(tensor, source.contents)
    else:
        record(_copy, {"target": tensor, "source": source}, {"target": True})


def draw_seed(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


def truncated_normal(function: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """One step for the whole call: torch samples by rejection, in a loop that reads the values."""
    with private.unobserved():
        notice_writes([arguments["tensor"]])
        seed = draw_seed(arguments["generator"])
        record(function, arguments | {"generator": None}, {"tensor": True}, seed=seed)


def _kept(tensor: torch.Tensor) -> InitRecipe | torch.Tensor:
    """A real tensor is copied, since its owner may change it."""
    return recipe_of(tensor) if private.is_meta(tensor) else tensor.detach().to("cpu", copy=True)


def _on(contents: StorageContents) -> Callable[[InitRecipe], InitRecipe]:
    return lambda recipe: replace(recipe, contents=contents)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)


def _without(spans: tuple[Span, ...], cut: Span) -> tuple[Span, ...]:
    parts = (part for low, high in spans for part in ((low, min(high, cut[0])), (max(low, cut[1]), high)))
    return tuple((low, high) for low, high in parts if low < high)
