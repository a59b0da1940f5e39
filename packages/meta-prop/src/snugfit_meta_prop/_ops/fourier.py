"""Fourier transforms, and the views between complex and real numbers."""

import math
from collections.abc import Iterator

from snugfit.plugin import Axis, OpCall, TensorMetadata
from snugfit_meta_prop._tables.axes import first_input, other_dims, rule
from snugfit_meta_prop._tables.costs import TEMPORARIES, Guess, Outputs, perhaps
from snugfit_meta_prop._tables.operators import entry

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


@rule(" ".join(f"fft_{kind}{rank}.default" for kind in _KINDS for rank in ("", "2", "n")))
@rule("_fft_c2c.default _fft_r2c.default _fft_c2r.default fft_fftshift.default fft_ifftshift.default")
def _transform_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    """Given only lengths, it transforms the last dimensions."""
    dims = range(-len(call.named().get("s") or ()), 0) if call["dim"] is None else call["dim"]
    return first_input(call, output, other_dims(dims, output.ndim))


@rule("stft.default")
def _spectrogram_axes(call: OpCall, output: TensorMetadata) -> Iterator[Axis]:
    return first_input(call, output, range(call.inputs[0].ndim - 1))


@rule("real.default imag.default view_as_real.default view_as_complex.default")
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
