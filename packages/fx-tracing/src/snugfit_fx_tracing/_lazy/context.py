"""`LazyInitContext`: build a model with no memory, and give it values later."""

import os
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import nn

from snugfit.internal.text import SnugfitWarning
from snugfit_fx_tracing._lazy import _torch_private as private
from snugfit_fx_tracing._lazy.checkpoint import point_at
from snugfit_fx_tracing._lazy.materialise import materialise
from snugfit_fx_tracing._lazy.recorder import recording

M = TypeVar("M", bound=nn.Module)


class LazyInitContext:
    """Tensors made inside it are on the meta device, with a record of how to make each one's value.

    It records only its own thread. Enter it again to change the model, as in `with context: model.half()`.

    Inside it a recorded tensor says that it is on the CPU, as libraries skip initialisation on the meta
    device. A constructor may read values, which are then computed; `.numpy()` gives a read-only copy. Tensors
    made from NumPy arrays and sparse tensors stay real, and one that the model does not hold stays on the
    meta device. An initialisation that is overwritten never runs, and what `torch.empty` leaves is zero.

    Outside it, tying, views, `requires_grad_` and `nn.init.trunc_normal_` are honoured. Any other write, or a
    new meta tensor, is refused when the values are made. To see those, a few attributes of torch are wrapped
    for as long as a recorded tensor is alive.
    """

    __module__ = "snugfit_fx_tracing"

    def __init__(self) -> None:
        self._open: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        recorder = recording()
        recorder.__enter__()
        self._open.append(recorder)
        return self

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(None, None, None)

    def lazy_init_parameters(self, model: M, device: torch.device | str = "cpu") -> M:
        """Gives the model's meta tensors their values on `device`, in place and one at a time.

        Parameters stay the same objects. One that `fully_shard` or `transformer_mlp_pass` has sharded gets
        this rank's shard, on the device of its mesh. So does a `DTensor.from_local` of a view of this rank's
        part. Tensors in plain attributes get values too, and the RNG state is left as it was. If any value
        cannot be had, a `SnugfitError` names it and nothing changes.
        """
        with private.unobserved():
            target = torch.empty(0, device=device).device  # Fails now if there is no such device.
        if target.type == "meta":
            raise ValueError("device must be one that holds values, such as 'cpu', but got 'meta'.")
        materialise(model, target)
        return model

    def load_safetensors(self, model: nn.Module, path: str | os.PathLike[str]) -> None:
        """Points the model's meta parameters and buffers at a checkpoint, and reads no tensor yet.

        `path` is a .safetensors file, an `*.index.json`, or a folder with either. It must stay in place until
        the values are made. If it does not fit the model, a `SnugfitError` says how and nothing changes.

        Unlike `snugfit.load_safetensors`, it ignores keys that are left over, only warns about real tensors,
        asks no plugin to rename keys, and compares tied entries when they are read.
        """
        for message in point_at(model, Path(path), strict=None):
            warnings.warn(message, SnugfitWarning, stacklevel=2)
