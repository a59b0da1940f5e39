"""Fourier transforms, and the views between complex and real numbers."""

import math
from collections.abc import Iterator

import torch
from torch import fx

from snugfit.internal.graphs import Emitter
from snugfit.internal.operators import infer
from snugfit.plugin import Axis, OpCall, TensorMetadata
from snugfit_meta_prop._tables.axes import first_input, other_dims, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Guess, Outputs, perhaps
from snugfit_meta_prop._tables.derivatives import Form, Gradients, Linearised, Site, derivative
from snugfit_meta_prop._tables.operators import entry

aten = torch.ops.aten

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
_RANKS = ("", "2", "n")
_ADJOINTS = {
    "fft": aten.fft_ifftn.default,
    "ifft": aten.fft_fftn.default,
    "rfft": aten.fft_ifftn.default,
    "irfft": aten.fft_rfftn.default,
}
_OPPOSITE_NORMS = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


@rule(" ".join(f"fft_{kind}{rank}.default" for kind in _KINDS for rank in _RANKS))
@rule("_fft_c2c.default _fft_r2c.default _fft_c2r.default fft_fftshift.default fft_ifftshift.default")
def _transform_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """The inverse of a real signal is a conjugate view, which pieces could not be put together as."""
    is_lazy = any(infer(call).lazy_bits[0])
    return first_input(call, output, () if is_lazy else other_dims(_dims(call), output.ndim))


def _dims(call: OpCall) -> list[int]:
    """In the call's order. Given only lengths, it transforms the last dimensions."""
    dims, ndim = call["dim"], call.inputs[0].ndim
    dims = range(-(len(call.named().get("s") or ()) or ndim), 0) if dims is None else dims
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims)]


@derivative(" ".join(f"fft_{kind}{rank}.default" for kind in _ADJOINTS for rank in _RANKS))
def _transform_derivative(site: Site) -> Linearised | None:
    """The opposite transform, scaled as this one is. Autograd's own formulas write in place."""
    emit, call, source = site.emit, site.call, site.call.inputs[0]
    kind, dims = call.op.overloadpacket.__name__.removeprefix("fft_").rstrip("2n"), _dims(call)
    if site.form is Form.EAGER or not dims or (kind == "irfft" and not source.dtype.is_complex):
        return None
    result = site.forward()
    lengths, norm = (
        [emit.value(result).shape[dim] for dim in dims],
        _OPPOSITE_NORMS[call["norm"] or "backward"],
    )
    if kind == "rfft":  # Its result has half of the last length. The other half has no gradient.
        given = (call.named().get("s") or [call.named().get("n")])[-1]
        lengths[-1] = source.shape[dims[-1]] if given is None or given == -1 else given

    def pull_back(cotangents: Gradients) -> Gradients:
        gradient = emit.one(_ADJOINTS[kind], cotangents[0], lengths, dims, norm)
        if kind == "irfft":
            gradient = emit.one(
                aten.mul.Tensor, gradient, _times_read(emit, emit.value(gradient), dims[-1], lengths[-1])
            )
        gradient = gradient if source.dtype.is_complex else emit.one(aten.real.default, gradient)
        sizes = zip(reversed(source.shape), reversed(emit.value(gradient).shape), strict=True)
        widths = [width for wanted, size in sizes for width in (0, wanted - size)]
        return [emit.one(aten.constant_pad_nd.default, gradient, widths)]

    return Linearised(result, pull_back)


def _times_read(emit: Emitter, spectrum: TensorMetadata, dim: int, length: int) -> fx.Node:
    """Each frequency also stands for its mirror image, but for zero and the one that is its own."""
    doubled = emit(aten.arange.start_step, 0, 2 * spectrum.shape[dim], 2, device=spectrum.device)
    counts = emit(aten.add.Tensor, emit(aten.ne.Scalar, emit(aten.remainder.Scalar, doubled, length), 0), 1)
    return emit.reshape(counts, [spectrum.shape[dim], *[1] * (spectrum.ndim - dim - 1)])


@rule("stft.default")
def _spectrogram_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(call.inputs[0].ndim - 1))


@rule("real.default imag.default view_as_real.default view_as_complex.default _conj.default")
def _parts_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(min(output.ndim, call.inputs[0].ndim)))


@entry(TEMPORARIES, "_fft_c2c _fft_r2c _fft_c2r")
def _fourier_temporaries(call: OpCall, outputs: Outputs) -> list[int]:
    """The libraries may copy either side. cuFFT pads a length with a large prime factor to a power of two."""
    largest = max(call.inputs[0].nbytes, outputs[0].nbytes)
    if outputs[0].device.type == "cpu":
        return perhaps([largest] * 3)
    signal = max(call.inputs[0], outputs[0], key=lambda each: (not each.dtype.is_complex, each.numel))
    is_smooth = all(math.gcd(signal.shape[dim], 210**32) == signal.shape[dim] for dim in call["dim"])
    return perhaps([largest] * 3) if is_smooth else [Guess(largest)] * 8
