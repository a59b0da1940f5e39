"""Lists the tensors of a checkpoint's safetensors files, and reads them one at a time."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from snugfit import SnugfitError
from snugfit.internal.calls import FileRange, first_answer
from snugfit.internal.text import json_files
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy.joins import Joins
from snugfit_fx_tracing._lazy.values import listed, refuse

_MOST_INDEX_BYTES = 128 << 20  # About a million tensors.
DTYPES = {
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
class StoredEntry:
    file: Path
    stamp: tuple[int, int] | None
    key: str
    dtype: str
    shape: tuple[int, ...]
    start_byte: int

    def read(self) -> torch.Tensor:
        """With plain reads: `safe_open` maps the whole file, and its tensors keep the mapping alive."""
        value = torch.empty(self.shape, dtype=DTYPES[self.dtype], device="cpu")
        if _stamp(self.file) == self.stamp:
            with self.file.open("rb") as stream:
                stream.seek(self.start_byte)
                if stream.readinto(private.bytes_of(value)) == value.nbytes:
                    return value
        raise SnugfitError(
            f"{self.key} cannot be read: {self.file} has changed or gone since load_safetensors. "
            "Keep the checkpoint in place until the model is real."
        )

    @property
    def file_ranges(self) -> Sequence[FileRange]:
        return [FileRange(self.file, self.stamp, self.start_byte, math.prod(self.shape), DTYPES[self.dtype])]


@dataclass(frozen=True, eq=False)
class _Converted(StoredEntry):
    """One of the results of a plugin's function. Its `key` is its name in the model."""

    sources: Sequence[StoredEntry]
    convert: Callable[[Sequence[torch.Tensor]], Mapping[str, torch.Tensor]]
    ranges: Sequence[FileRange]

    def read(self) -> torch.Tensor:
        value = self.convert([each.read() for each in self.sources])[self.key].contiguous()
        return value if value.untyped_storage().nbytes() == value.nbytes else value.clone()

    @property
    def file_ranges(self) -> Sequence[FileRange]:
        return self.ranges


def as_in_model(model: nn.Module, stored: dict[str, StoredEntry]) -> dict[str, StoredEntry]:
    """With the names and shapes that the model's library gives them as it loads."""
    readable = [key for key, each in stored.items() if each.dtype in DTYPES]
    conversions = first_answer("snugfit_checkpoint_conversions", model=model, keys=readable) or {}
    names = {dtype: name for name, dtype in DTYPES.items()}
    taken = {key for keys in conversions for key in keys}
    found = {key: each for key, each in stored.items() if key not in taken}
    for keys, convert in conversions.items():
        first = (sources := [stored[key] for key in keys])[0]
        with private.unobserved():
            given = [torch.empty(each.shape, dtype=DTYPES[each.dtype], device="meta") for each in sources]
        try:
            with torch.inference_mode(False), Joins(given, [each.file_ranges for each in sources]) as joins:
                made = convert(given)
        except (RuntimeError, ValueError) as error:
            raise SnugfitError(
                f"{listed(list(keys))} in {first.file} cannot be converted for this model: {error}"
            ) from error
        same = {
            id(each): entry for each, entry in zip(given, sources, strict=True) if not private.version(each)
        }
        for name, value in made.items():
            found[name] = same.get(id(value)) or _Converted(
                first.file,
                None,
                name,
                names[value.dtype],
                tuple(value.shape),
                0,
                sources,
                convert,
                joins.ranges_of(value),
            )
    return found


def catalogue(path: Path) -> dict[str, StoredEntry]:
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


def _header(file: Path) -> dict[str, StoredEntry]:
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
        key: StoredEntry(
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
