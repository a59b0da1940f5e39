"""Random programs with what models rarely have: complex numbers, FFTs, empty tensors, the rarer reductions,
and inputs that are strided, conjugated or views of each other."""

import math

import torch

from .programs import _Grower
from .training_programs import _TrainingGrower

_COMMON = "unary binary widen permutation reshape product cut"
_MIXES = [
    f"{_COMMON} to_complex to_complex on_complex on_complex on_complex to_real join rowwise reduction",
    f"{_COMMON} to_complex to_complex on_complex on_complex lazy_view lazy_view to_real write rare_view",
    f"{_COMMON} fourier fourier fourier on_complex to_real padding rowwise",
    f"{_COMMON} emptied emptied rejoin rejoin with_nothing with_nothing join rowwise write attention",
    f"{_COMMON} rare_reduction rare_reduction rare_reduction rounding rowwise mask attention",
    f"{_COMMON} binary binary binary attention attention write rare_write join loss rounding rowwise",
]


class _Unusual:
    """Steps for either kind of grower."""

    def __init__(self, seed):
        super().__init__(seed)
        self.mixes = [mix.split() for mix in _MIXES]

    def allows(self, result):
        return result.numel() == 0 or super().allows(result)

    def goes_on(self, result):
        is_wide = result.dtype in (torch.float64, torch.complex128)
        return is_wide and result.isfinite().all() and result.numel() != 1

    def new(self, shape, classes=None, scale=1.0, **options):
        """Often a view of another input, which the caller takes."""
        shape, made = list(shape), super().new
        if classes is not None or options or not shape or not math.prod(shape) or self.chance(0.6):
            return made(shape, classes, scale, **options)
        at = self.random.randrange(len(shape))
        lead, pairs = ":, " * at, "torch.view_as_complex(%s.contiguous())"
        twins = [name for name, x in self.inputs.items() if list(x.shape) == shape and x.is_floating_point()]
        if twins and self.chance(0.6):
            square = len(shape) > 1 and shape[-1] == shape[-2]
            return self.view(self.pick(twins) + self.pick(("", "[:]", ".mT" * square, ".detach()")))
        forms = {
            f"%s[{lead}1::2]": [*shape[:at], 2 * shape[at], *shape[at + 1 :]],
            f"%s[{lead}1:-2]": [*shape[:at], shape[at] + 3, *shape[at + 1 :]],
            f"%s.expand({shape})": [*shape[:at], 1, *shape[at + 1 :]],
            "%s[..., 1]": [*shape, 3],
            self.pick((pairs, f"{pairs}.conj()", f"{pairs}.conj().imag")): [*shape, 2],
        }
        form = self.pick([*forms])
        return self.view(form % made(forms[form], None, scale))

    def to_complex(self, x, shape):
        other = self.partner(shape)
        forms = [
            f"{x} * (0.6 + 0.8j)",
            f"torch.complex({x}, {other}.cos().expand({shape}))",
            f"{x} + 1j * {other}",
        ]
        forms += [f"torch.polar({x}.abs(), {x})", f"{x}.cdouble()", f"(1j * {x}).exp()"]
        return self.pick([*forms, f"torch.view_as_complex(torch.stack([{x}, {x}.sin()], -1))"])

    def on_complex(self, x, shape):
        dim, size = self.dim(shape), self.pick((3, 8, 13))
        weight = f"({self.new([shape[-1], size], scale=0.3)} * (1 - 0.5j))"
        forms = [f"{x}.conj() * {x}.cos()", f"{x} @ {weight}", f"{x}.conj() @ {weight}", f"{x} @ {x}.mH / 9"]
        forms += [
            f"{x}.nan_to_num(1.0, 2.0, -2.0)",
            f"{x}.sgn()",
            f"{x} / ({x}.abs() + 1)",
            f"{x}.conj() + 1",
        ]
        forms += [
            f"{x}.cumsum({dim})",
            f"{x}.square()",
            f"{x}.conj_physical()",
            f"{x} - {x}.mean({dim}, True)",
        ]
        forms += [f"torch.where({x}.real > 0.123, {x}, 1j)", f"torch.einsum('...a,ab->...b', {x}, {weight})"]
        return self.pick([*forms, f"F.linear({x}, {weight}.mH)", f"{x}.conj().masked_fill({x}.real > 1, 2j)"])

    def lazy_view(self, x, shape):
        forms = (
            "X.conj(); X.mH; X.conj().imag; X.adjoint(); X.resolve_conj(); X.resolve_neg(); X.imag; X.real"
        )
        return self.pick(forms.split("; ")).replace("X", x)

    def to_real(self, x, shape):
        forms = "X.abs(); X.real * 2; X.imag + 1; X.conj().imag.sin(); torch.view_as_real(X); (X + 9).angle()"
        forms += (
            "; torch.view_as_real(X.resolve_conj()); (X * X.conj()).real; torch.view_as_real(X.conj() * 2)"
        )
        return self.pick(forms.split("; ")).replace("X", x)

    def fourier(self, x, shape):
        dim, length = self.dim(shape), self.pick((None, None, 5, 16))
        name = self.pick(("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"))
        forms = [f"torch.fft.{name}({x}, {length}, {dim}, 'ortho')"] * 4 + [f"torch.fft.fftshift({x}, {dim})"]
        forms += [f"torch.fft.{name}{self.pick('2n')}({x}, norm='ortho')"] * 2
        spectrum = f"torch.fft.rfft({x}) * torch.fft.rfft({self.new(shape[-1:], scale=0.2)})"
        window = f"window={self.new([4])}, return_complex=True"
        forms += [
            f"torch.fft.irfft({spectrum}, {shape[-1]})",
            f"torch.stft({x}.flatten(0, -2), 4, 2, {window})",
        ]
        return self.pick(forms)

    def emptied(self, x, shape):
        at = self.random.randrange(len(shape))
        none = self.new([0], classes=1)
        forms = [f"{x}[{':, ' * at}{index}]" for index in (":0", "2:1", none)]
        return self.pick([*forms, f"{x}.index_select({at}, {none})", f"{x}.unsqueeze({at})[{':, ' * at}:0]"])

    def rejoin(self, x, shape):
        full = self.pick([name for name in self.pool if self.scope[name].numel()])
        forms = [f"torch.cat([{x}, {full}], {at})" for at, size in enumerate(shape) if not size]
        forms += [f"{full} + {x}.sum({at}, True)" for at, size in enumerate(shape) if not size]
        return self.pick([*forms, f"{full} + {x}.sum()", f"{full} * {x}.prod()"])

    def with_nothing(self, x, shape):
        """As for an expert that got no tokens."""
        at = self.random.randrange(len(shape))
        none, lead = self.new([0], classes=1), ":, " * at
        picked = f"{x}.index_select({at}, {none}).sin()"
        forms = [f"{x}.index_add({at}, {none}, {picked})", f"{x}.index_copy({at}, {none}, {picked})"]
        forms += [
            f"{x}[{lead}{none}] = {picked}",
            f"_ = {x}[{lead}:0].mul_(3)",
            f"{x}.index_fill({at}, {none}, 2)",
        ]
        forms += [
            f"{x} + {x}[..., :0] @ {self.new([0, shape[-1]])}",
            f"torch.cat([{x}.new_empty(0), {x}], {at})",
        ]
        forms += [f"{x} + F.linear({x}[..., :0], {self.new([shape[-1], 0])}, {self.new(shape[-1:])})"]
        return self.pick([*forms, f"{x}.scatter_add({at}, {picked}.long(), {picked})"])

    def rare_reduction(self, x, shape):
        """Noise breaks ties."""
        dim, keep = self.dim(shape), self.chance(0.6)
        noisy, options = f"({x} + {super().new(shape, scale=0.01)})", f"dim={dim}, keepdim={keep}"
        forms = [f"{x}.{op}({options})" for op in ("nansum", "nanmean", "std", "tanh().prod")]
        forms += [f"{noisy}.{op}({options}).values" for op in ("median", "nanmedian", "mode")]
        forms += [f"{noisy}.norm({order}, {options})" for order in (0, 1, 3, 0.5, "inf", "-inf")]
        forms += [f"{noisy}.kthvalue(2, {options}).values", f"{noisy}.quantile(0.3, {options})"]
        forms += [f"{noisy}.aminmax({options})[{self.pick((0, 1))}]", f"{noisy}.cummin({dim}).values"]
        forms += [
            f"{x} * ({x} > 0.7123).count_nonzero({self.pick((dim, None))}).sum()",
            f"{x}.tanh().cumprod({dim})",
        ]
        forms += [f"{x}.logcumsumexp({dim})", f"{x}.diff(dim={dim})", f"torch.trapezoid({x}, dim={dim})"]
        forms += [
            f"torch.linalg.matrix_norm({noisy}, {self.pick((1, 'inf', repr('fro')))})",
            f"{noisy}.median()",
        ]
        forms += [
            f"F.cosine_similarity({x}, {noisy}.cos(), {dim})",
            f"torch.linalg.vecdot({x}, {noisy}, dim={dim})",
        ]
        forms += [
            f"{x}.renorm(2, {dim}, 1.5)",
            f"{x} + {noisy}.detach().histc(5, -2.1, 2.1)[2]",
            f"{x}.sum_to_size(1)",
        ]
        return self.pick([*forms, f"torch.std_mean({x}, {options})[0]", f"{x}.dist({noisy}.sin(), 3)"])

    def rounding(self, x, shape):
        """Of an input, which a plan cannot have rounded otherwise."""
        dtype = self.pick(("float16", "bfloat16", "float8_e4m3fn", "int8"))
        return f"{x} + {self.new(self.thinned(shape))}.detach().to(torch.{dtype}).double()"


class UnusualGrower(_Unusual, _Grower):
    pass


class UnusualTrainingGrower(_Unusual, _TrainingGrower):
    def __init__(self, seed):
        super().__init__(seed)
        self.mixes = [
            [*mix, *self.pick(("", "", "scatter scatter", "unseen several")).split()] for mix in self.mixes
        ]
