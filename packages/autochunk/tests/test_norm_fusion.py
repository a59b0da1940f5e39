"""A spelled-out RMS norm becomes one call on CUDA."""

import pytest
import torch

from snugfit_autochunk._rewrite import fused_norms

from .checks import check


def scale(x, dim=-1, power=2):
    return torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-3)


def _llama(x, w):
    wide = x.float()
    return w * (wide * scale(wide)).to(x.dtype)


def _gemma(x, w):
    wide = x.float()
    return (wide * scale(wide) * (1 + w.float())).to(x.dtype)


def _written(x, w):
    wide = x.float()
    x.add_(1)
    return (wide * scale(wide)).to(x.dtype)


def _changed(change):
    return lambda x, w: change(x.float(), w).to(x.dtype)


FUSES = {
    "Llama": _llama,
    "Gemma": _gemma,
    "T5": lambda x, w: w * (x * scale(x.float())).to(x.dtype),
    "a weight for each row": lambda x, w: _llama(x, w[:, None]),
}
STAYS = {
    "another axis": _changed(lambda x, w: x * scale(x, 1)),
    "another power": _changed(lambda x, w: x * scale(x, power=4)),
    "another tensor": _changed(lambda x, w: (x + 1) * scale(x)),
    "the scale is read again": _changed(lambda x, w: x * (s := scale(x)) + s),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*FUSES, *STAYS, "written"])
def test_only_a_norm_is_fused(name, dtype, device, monkeypatch):
    monkeypatch.setattr(fused_norms, "_FUSED_ON", (device,))
    inputs = [torch.randn(shape, device=device).to(dtype) for shape in ((3, 37, 37), (37,))]
    code = check((FUSES | STAYS).get(name, _written), inputs, 1 << 32, fuse=True).plan.code
    assert name == "written" or ("rms_norm" in code) == (name in FUSES)
