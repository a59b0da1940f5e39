"""Points the meta tensors of a model at their entries in safetensors files."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import FileRange
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger, tripwires
from snugfit_fx_tracing._lazy.catalogue import DTYPES, StoredEntry, as_in_model, catalogue
from snugfit_fx_tracing._lazy.initialisers import initial_recipes
from snugfit_fx_tracing._lazy.recipes import ViewLayout, made_by
from snugfit_fx_tracing._lazy.values import Slot, listed, refuse, slots, was_recorded, whole_tensors

_QUANTISED = (
    "It is quantised there, and load_safetensors does not rebuild quantised layers. Use an unquantised "
    "checkpoint, or load this one on the CPU with its own library, as by from_pretrained, and fit that model"
)


@dataclass(frozen=True)
class _Reading:
    """Of a tensor's entries, one for each of its tied names that the checkpoint has."""

    entries: tuple[StoredEntry, ...]
    dtype: torch.dtype
    remedies: tuple[str, ...] = ()
    """For each entry, what to do if it differs from the first."""

    @property
    def file_ranges(self) -> Sequence[FileRange]:
        """Several entries must first be compared."""
        first, *rest = self.entries
        return () if rest else first.file_ranges

    def compared(self) -> "_Reading":
        """The same from one entry. If there are several, they are read and compared now."""
        if self.entries[1:]:
            with private.unobserved():
                self()
        return _Reading(self.entries[:1], self.dtype)

    def __call__(self) -> torch.Tensor:
        first, *rest = self.entries
        value = first.read()
        for other, remedy in zip(rest, self.remedies[1:], strict=True):
            again = other.read().to(value.dtype)
            if private.bytes_of(again) != private.bytes_of(value):
                raise SnugfitError(
                    f"{first.key} and {other.key} are tied in the model, but differ in {other.file}. {remedy}"
                )
        return value.to(self.dtype)


def point_at(model: nn.Module, path: Path, strict: bool | None) -> list[str]:
    """Returns warnings. With a `strict` of None only meta tensors count, and all must be there."""
    wholes, stored = whole_tensors(model), catalogue(path.absolute())
    stored = stored if strict is None else as_in_model(model, stored)
    keys, with_scales = _keys(model, stored), {key.rpartition(".")[0] for key in stored}
    real = {slot: slot.tensor for slot in slots(model) if not private.is_meta(slot.tensor)}
    skipped = [slot.name for slot in real if strict is None and keys[slot.name] in stored]
    sources, others, missing, problems = [], [], [], dict[str, str | None]()
    for tensor, tied in [*_ties(wholes), *_same_objects({} if strict is None else real)]:
        names = [slot.name for slot in tied if private.is_persistent(slot.module, slot.attribute)]
        found = {
            stored[keys[each.name]]: each for each in tied if each.name in names and keys[each.name] in stored
        }
        entries, remedies = tuple(found), tuple(_untying(each, tied) for each in found.values())
        if entries or (names and strict is not False):
            problems[names[0]] = _problem(tensor, entries, path, with_scales)
            sources.append((tensor, _Reading(entries, tensor.dtype, remedies)))
        else:
            others += [tensor] * private.is_meta(tensor)
            missing += names[:1]
    left_over = f"is in {path}, but not in the model. To leave it out, pass strict=False"
    has_scales = any(_QUANTISED in each for each in problems.values() if each)  # They are not to be left out.
    unused = sorted(stored.keys() - keys.values()) if strict and not has_scales else ()
    refuse(problems | dict.fromkeys(unused, left_over))
    if strict is not None:
        sources = [(tensor, reading.compared()) for tensor, reading in sources]
    # Once it has a checkpoint the model counts as recorded, so its other buffers need their recipes now.
    initial = initial_recipes(model) if others and not was_recorded(model) else {}
    ledger.notice_writes(wholes.values())
    with private.unobserved():
        for tensor in others if initial else ():
            ledger.assign(tensor, initial[id(tensor)])
        for tensor, reading in sources:
            if private.is_meta(tensor):
                layout = ViewLayout.of(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                ledger.assign(tensor, made_by(reading, layout))
            else:
                tensor.copy_(reading())
        for slot, whole in wholes.items():
            private.clear_version(whole)
            tripwires.mark(slot.module)
    notes = []
    if skipped:
        advice = "To load those too, use snugfit.load_safetensors."
        notes += [
            f"load_safetensors does not load what is not on the meta device: {listed(skipped)}. {advice}"
        ]
    if missing:
        advice = "If they are not new layers, check that the checkpoint is this model's."
        notes += [f"{path} lacks these, which keep their initial values: {listed(missing)}. {advice}"]
    return notes


def _same_objects(real: dict[Slot, torch.Tensor]) -> list[tuple[torch.Tensor, list[Slot]]]:
    ties: dict[int, tuple[torch.Tensor, list[Slot]]] = {}
    for slot, tensor in real.items():
        ties.setdefault(id(tensor), (tensor, []))[1].append(slot)
    return list(ties.values())


def _ties(wholes: dict[Slot, torch.Tensor]) -> list[tuple[torch.Tensor, list[Slot]]]:
    """Slots that see the same elements, whether or not through the same object."""
    ties: dict[tuple[int, ViewLayout], tuple[torch.Tensor, list[Slot]]] = {}
    with private.unobserved():
        for slot, whole in wholes.items():
            ties.setdefault((id(whole.untyped_storage()), ViewLayout.of(whole)), (whole, []))[1].append(slot)
    return list(ties.values())


def _untying(slot: Slot, tied: Sequence[Slot]) -> str:
    """It is left to the user, as an optimizer that exists already would not train the new parameter."""
    shares_module = sum((each.module, each.attribute) == (slot.module, slot.attribute) for each in tied) > 1
    if shares_module or type(slot.tensor) is not nn.Parameter:
        return "Build the model without that tie."
    name = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", f"model.{slot.name}")
    frozen = ", requires_grad=False" * (not slot.tensor.requires_grad)
    return (
        "To load both, untie them before load_safetensors, and before you make an optimizer:\n"
        f"    {name} = torch.nn.Parameter(torch.empty_like({name}){frozen})"
    )


def _problem(
    tensor: torch.Tensor, entries: tuple[StoredEntry, ...], path: Path, with_scales: Collection[str]
) -> str | None:
    """`with_scales` has the keys that others begin with, as `weight.absmax` does with `weight`."""
    if not entries:
        return f"is missing from {path}. Check that the checkpoint is of this model"
    if not private.is_meta(tensor) and type(tensor) not in (torch.Tensor, nn.Parameter):
        return f"is a {type(tensor).__name__} that has values already. Use load_state_dict"
    for entry in entries:
        dtype, is_misshapen = DTYPES.get(entry.dtype), entry.shape != tuple(tensor.shape)
        is_weight = tensor.requires_grad or (isinstance(tensor, nn.Parameter) and tensor.is_floating_point())
        # Integers for a float weight are quantised, and mean nothing without their scales.
        is_codes = dtype is None or (is_weight and not (dtype.is_floating_point or dtype.is_complex))
        if is_codes or (is_misshapen and entry.key in with_scales):
            return f"is {tensor.dtype}, but {entry.dtype} in {entry.file}. {_QUANTISED}"
        if is_misshapen:
            return (
                f"has shape {tuple(tensor.shape)}, but {entry.shape} in {entry.file}. Check the model's sizes"
            )
    return None


def _keys(model: nn.Module, stored: Collection[str]) -> dict[str, str]:
    """For each name in the model. Only one of the two may have a head, and so a prefix on its base."""
    names = [slot.name for slot in slots(model)]
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    in_model, in_file = (any(name.startswith(prefix) for name in each) for each in (names, stored))
    if in_model == in_file:
        return {name: name for name in names}
    return {name: name.removeprefix(prefix) if in_model else prefix + name for name in names}
