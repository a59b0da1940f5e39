"""Points the meta tensors of a model at their entries in safetensors files."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import FileRange
from snugfit.internal.text import json_files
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


@dataclass(frozen=True)
class _Reading:
    """Of a tensor's entries, one for each of its tied names that the checkpoint has."""

    entries: tuple[_Stored, ...]
    dtype: torch.dtype

    @property
    def file_range(self) -> FileRange | None:
        """Several entries must first be compared."""
        first, *rest = self.entries
        return None if rest else FileRange(first.file, first.stamp, first.start_byte, _DTYPES[first.dtype])

    def __call__(self) -> torch.Tensor:
        first, *rest = self.entries
        value = first.read()
        for other in rest:
            again = other.read().to(value.dtype)
            if private.bytes_of(again) != private.bytes_of(value):
                raise SnugfitError(
                    f"{first.key} and {other.key} are tied in the model, but differ in {other.file}. "
                    "Build the model without that tie."
                )
        return value.to(self.dtype)


def point_at(model: nn.Module, path: Path, strict: bool | None) -> list[str]:
    """Returns warnings. With a `strict` of None only meta tensors count, and all must be there."""
    wholes, stored = whole_tensors(model), _catalogue(path.absolute())
    keys = _keys(model, stored)
    real = {slot: slot.tensor for slot in slots(model) if not private.is_meta(slot.tensor)}
    skipped = [slot.name for slot in real if strict is None and keys[slot.name] in stored]
    sources, others, missing, problems = [], [], [], dict[str, str | None]()
    for tensor, tied in [*_ties(wholes), *_same_objects({} if strict is None else real)]:
        names = [slot.name for slot in tied if private.is_persistent(slot.module, slot.attribute)]
        entries = tuple(dict.fromkeys(stored[keys[name]] for name in names if keys[name] in stored))
        if entries or (names and strict is not False):
            problems[names[0]] = _problem(tensor, entries, path)
            sources.append((tensor, _Reading(entries, tensor.dtype)))
        else:
            others += [tensor] * private.is_meta(tensor)
            missing += names[:1]
    left_over = f"is in {path}, but not in the model. To leave it out, pass strict=False"
    refuse(problems | dict.fromkeys(sorted(stored.keys() - keys.values()) if strict else (), left_over))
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
    notes = {
        "load_safetensors does not load what is not on the meta device": skipped,
        f"{path} lacks these, which keep their initial values": missing,
    }
    return [f"{text}: {listed(names)}." for text, names in notes.items() if names]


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


def _problem(tensor: torch.Tensor, entries: tuple[_Stored, ...], path: Path) -> str | None:
    if not entries:
        return f"is missing from {path}. Check that the checkpoint is of this model"
    if not private.is_meta(tensor) and type(tensor) not in (torch.Tensor, nn.Parameter):
        return f"is a {type(tensor).__name__} that has values already. Use load_state_dict"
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
