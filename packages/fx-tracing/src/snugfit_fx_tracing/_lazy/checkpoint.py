"""Points the meta tensors of a model at their entries in safetensors files."""

import json
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.text import SnugfitWarning, json_files
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy import ledger, tripwires
from snugfit_fx_tracing._lazy.initialisers import initial_recipes
from snugfit_fx_tracing._lazy.recipes import ViewLayout, made_by
from snugfit_fx_tracing._lazy.values import Slot, listed, refuse, slots, was_recorded, whole_tensors

_MOST_INDEX_BYTES = 128 << 20  # About a million tensors.
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class _Stored:
    file: Path
    stamp: tuple[int, int] | None
    key: str
    dtype: str
    shape: tuple[int, ...]
    start_byte: int

    def read(self) -> torch.Tensor:
        """With plain reads: `safe_open` maps the whole file, and its tensors keep the mapping alive."""
        value = torch.empty(self.shape, dtype=_DTYPES[self.dtype], device="cpu")
        if _stamp(self.file) == self.stamp:
            with self.file.open("rb") as stream:
                stream.seek(self.start_byte)
                if stream.readinto(private.bytes_of(value)) == value.nbytes:
                    return value
        raise SnugfitError(
            f"{self.key} cannot be read: {self.file} has changed or gone since load_safetensors. "
            "Keep the checkpoint in place until the model is real."
        )


def point_at(model: nn.Module, path: Path) -> None:
    wholes, stored = whole_tensors(model), _catalogue(path.absolute())
    keys = _keys(model, stored)
    sources, others, problems = [], [], {}
    for tensor, tied in _ties(wholes):
        names = [slot.name for slot in tied if private.is_persistent(slot.module, slot.attribute)]
        entries = [stored[keys[name]] for name in names if keys[name] in stored]
        if names:
            problems[names[0]] = _problem(tensor, entries, path)
            sources.append((tensor, entries))
        else:
            others.append(tensor)
    refuse(problems)
    real = [slot.name for slot in slots(model) if not private.is_meta(slot.tensor)]
    if skipped := [name for name in real if keys[name] in stored]:
        message = f"load_safetensors does not load what is not on the meta device: {listed(skipped)}."
        warnings.warn(message, SnugfitWarning, stacklevel=3)
    # Once it has a checkpoint the model counts as recorded, so its other buffers need their recipes now.
    initial = initial_recipes(model) if others and not was_recorded(model) else {}
    ledger.notice_writes(wholes.values())
    with private.unobserved():
        for tensor in others if initial else ():
            ledger.assign(tensor, initial[id(tensor)])
        for tensor, entries in sources:
            layout = ViewLayout.of(torch.empty(tensor.shape, dtype=_DTYPES[entries[0].dtype], device="meta"))
            ledger.assign(tensor, made_by(partial(_read_tied, entries), layout))
        for slot, whole in wholes.items():
            private.clear_version(whole)
            tripwires.mark(slot.module)


def _ties(wholes: dict[Slot, torch.Tensor]) -> list[tuple[torch.Tensor, list[Slot]]]:
    """Slots that see the same elements, whether or not through the same object."""
    ties: dict[tuple[int, ViewLayout], tuple[torch.Tensor, list[Slot]]] = {}
    with private.unobserved():
        for slot, whole in wholes.items():
            ties.setdefault((id(whole.untyped_storage()), ViewLayout.of(whole)), (whole, []))[1].append(slot)
    return list(ties.values())


def _problem(tensor: torch.Tensor, entries: list[_Stored], path: Path) -> str | None:
    if not entries:
        return f"is missing from {path}. Check that the checkpoint is of this model"
    for entry in entries:
        if entry.shape != tuple(tensor.shape):
            return (
                f"has shape {tuple(tensor.shape)}, but {entry.shape} in {entry.file}. Check the model's sizes"
            )
        dtype = _DTYPES.get(entry.dtype)
        # Integers for a float weight are quantised, and mean nothing without their scales.
        if dtype is None or (tensor.requires_grad and not (dtype.is_floating_point or dtype.is_complex)):
            return f"is {tensor.dtype}, but {entry.dtype} in {entry.file}. Use an unquantised checkpoint"
    return None


def _read_tied(entries: list[_Stored]) -> torch.Tensor:
    first, *rest = dict.fromkeys(entries)
    value = first.read()
    for other in rest:
        again = other.read().to(value.dtype)
        if private.bytes_of(again) != private.bytes_of(value):
            raise SnugfitError(
                f"{first.key} and {other.key} are tied in the model, but differ in {other.file}. "
                "Build the model without that tie."
            )
    return value


def _keys(model: nn.Module, stored: Collection[str]) -> dict[str, str]:
    """For each name in the model. Only one of the two may have a head, and so a prefix on its base."""
    names = [slot.name for slot in slots(model)]
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    in_model, in_file = (any(name.startswith(prefix) for name in each) for each in (names, stored))
    if in_model == in_file:
        return {name: name for name in names}
    return {name: name.removeprefix(prefix) if in_model else prefix + name for name in names}


def _catalogue(path: Path) -> dict[str, _Stored]:
    if path.is_dir():
        indexes = [each for each in sorted(path.glob("*.index.json")) if ".bin." not in each.name]
        found = indexes or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            raise SnugfitError(
                f"{path} should hold one *.index.json or one .safetensors file, but holds "
                f"{listed([each.name for each in found]) or 'neither'}. Pass the path of the file to load."
            )
        path = found[0]
    if path.suffix != ".json":
        return _header(path)
    try:
        index = json_files.parse(json_files.read_bytes(path, _MOST_INDEX_BYTES))
        places = {key: path.parent / name for key, name in index["weight_map"].items()}
    except json_files.LimitError as error:
        raise SnugfitError(f"{path} {error} for an index.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SnugfitError(f"{path} cannot be read as an index with a weight_map: {error!r}.") from error
    headers = {file: _header(file) for file in dict.fromkeys(places.values())}
    absent = {key: file for key, file in places.items() if key not in headers[file]}
    refuse({key: f"is not in {file}, where {path.name} puts it" for key, file in absent.items()})
    return {key: headers[file][key] for key, file in places.items()}


def _header(file: Path) -> dict[str, _Stored]:
    try:
        import safetensors
    except ImportError as error:
        raise SnugfitError(
            "load_safetensors needs the safetensors package: pip install 'snugfit-fx-tracing[safetensors]'."
        ) from error
    stamp = _stamp(file)
    try:
        # This checks the header against the file's length. Under "pt" it would make the file a storage.
        with safetensors.safe_open(file, framework="numpy"), file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except (OSError, safetensors.SafetensorError) as error:
        raise SnugfitError(f"{file} cannot be read as a safetensors file: {error}.") from error
    return {
        key: _Stored(
            file, stamp, key, each["dtype"], tuple(each["shape"]), 8 + length + each["data_offsets"][0]
        )
        for key, each in header.items()
        if key != "__metadata__"
    }


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
