"""Random small programs over the supported operators, each a function of its seed.

A program is grown by running it, so a step that torch refuses is simply left out. Its steps are lines of
Python, which a failing test prints.
"""

import itertools
import math
import random

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 6, 7, 7, 8, 11, 12, 13, 16, 17)
MOST_ELEMENTS = 60_000


class Program:
    def __init__(self, seed, device="cpu", kind=None):
        grower = (kind or _Grower)(seed)
        grower.grow()
        self._views = grower.views
        self.source, self._inputs, self._device = grower.source(), grower.inputs, device
        scope = {"torch": torch, "F": F, "inf": math.inf, "DEVICE": device}
        exec(compile(self.source, f"<program {seed}>", "exec"), scope)
        self.function = scope["program"]

    def inputs(self, device=None):
        """Fresh copies, as a program may write into them."""
        tensors = {name: _copy(tensor, device or self._device) for name, tensor in self._inputs.items()}
        return [*tensors.values(), *viewed(self._views, tensors).values()]

    def __str__(self):
        notes = (f"# {name}: {tuple(x.shape)} {x.stride()} {x.dtype}" for name, x in self._inputs.items())
        return "\n".join([*notes, f"# {self._views}", self.source])


def viewed(views, tensors):
    """`views` has an expression of `tensors` for each name."""
    return {name: eval(text, {"torch": torch, **tensors}) for name, text in views.items()}


def _copy(tensor, device="cpu"):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy.copy_(tensor)


class _Grower:
    """Each method named in a mix takes a tensor's name and shape, and returns a line or an expression."""

    def __init__(self, seed):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.pick, self.chance = self.random.choice, lambda p: self.random.random() < p
        self.scope = {"torch": torch, "F": F, "inf": math.inf, "DEVICE": "cpu"}
        self.inputs, self.lines, self.pool, self.results = {}, [], [], []
        self.views = {}
        self.layers, self.mixes = self.pick((1,) * 9 + (2, 6)), MIXES

    def source(self):
        lines = self.lines
        if self.layers > 1:
            last = self.scope[self.pool[-1]]
            number = ".flatten()[-1]" if last.numel() else ".sum()"
            carry = f"x0 = x0 + {self.pool[-1]}{number}{'.real' * last.is_complex()}.tanh()"
            lines = [f"for _ in range({self.layers}):", *(f"    {line}" for line in (*lines, carry))]
        lines = [*lines, f"return {', '.join(self.results)},"]
        used = "\n    ".join(lines)
        return f"def program({', '.join([*self.inputs, *self.views])}):\n    {used}\n"

    def grow(self):
        mix = self.pick(self.mixes)
        with torch.random.fork_rng(devices=[]):
            if "convolution" in mix:
                space = [self.random.randint(9, 41) for _ in range(self.pick((1, 2, 2)))]
                self.pool.append(self.new([self.pick((1, 1, 2)), self.pick((1, 2, 4)), *space]))
                self.attempt("convolution")
            else:
                self.pool.append(self.new(self.pick(SIZES) for _ in range(self.random.randint(1, 3))))
                self.attempt("widen")
            for _ in range(self.random.randint(3, 12)):
                any(self.attempt(self.pick(mix)) for _ in range(4))
            if self.chance(0.7):
                any(self.attempt(self.pick(("reduction", "reduction", "loss", "ranking"))) for _ in range(4))
            self.results.append(self.pool[-1])
            while self.chance(0.3):
                self.results.append(self.pick(self.pool) + self.pick(("", "", ".unsqueeze(0)", ".sum()")))

    def attempt(self, kind):
        x = self.pool[-1] if self.chance(0.85) else self.pick(self.pool)
        name, known = f"t{len(self.lines)}", {*self.inputs, *self.views}
        try:
            text = getattr(self, kind)(x, list(self.scope[x].shape))
            line = text if " = " in text else f"{name} = {text}"
            exec(line, self.scope)
            result = self.scope[name] if line != text else self.scope[x]
            if line != text and not self.allows(result):
                raise ValueError(line)
        except (RuntimeError, ValueError, IndexError, AssertionError, TypeError, ZeroDivisionError):
            self.views = {key: value for key, value in self.views.items() if key in known}
            self.inputs = {key: value for key, value in self.inputs.items() if key in known}
            return False
        self.lines.append(line)
        if line != text:
            (self.pool if self.goes_on(result) else self.results).append(name)
        return True

    def allows(self, result):
        return 0 < result.numel() <= MOST_ELEMENTS

    def goes_on(self, result):
        return result.dtype == torch.float64 and result.isfinite().all() and result.numel() > 1

    def view(self, text):
        """An input that the caller makes of others."""
        name = f"v{len(self.views)}"
        self.views[name], self.scope[name] = text, eval(text, self.scope)
        return name

    def new(self, shape, classes=None, scale=1.0):
        shape, name = list(shape), next(f"x{at}" for at in itertools.count() if f"x{at}" not in self.inputs)
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(shape)
        if classes is None:
            tensor = torch.randn(shape, dtype=torch.float64, generator=self.generator) * scale
        else:
            tensor = torch.randint(classes, shape, generator=self.generator)
        if len(shape) > 1 and self.chance(0.2):
            order = self.order(shape) if len(shape) != 4 or self.chance(0.5) else [0, 2, 3, 1]
            tensor = tensor.permute(order).contiguous().permute([order.index(d) for d in range(len(shape))])
        self.inputs[name], self.scope[name] = tensor, _copy(tensor)
        return name

    def order(self, shape):
        return self.random.sample(range(len(shape)), len(shape))

    def dim(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def thinned(self, shape):
        """A shape that broadcasts to `shape`."""
        return [size if self.chance(0.6) else 1 for size in shape[self.pick((0, 0, 1, 2)) :]]

    def partner(self, shape):
        """An earlier tensor that broadcasts to `shape`, or a new input."""
        found = []
        for name in self.pool:
            its = list(self.scope[name].shape)
            if len(its) <= len(shape) and all(
                a in (1, b) for a, b in zip(its[::-1], shape[::-1], strict=False)
            ):
                found.append(name)
            if len(its) > 1 and [*its[:-2], its[-1], its[-2]] == shape:
                found.append(f"{name}.mT")
        return self.pick(found) if found and self.chance(0.6) else self.new(self.thinned(shape))

    def widen(self, x, shape):
        at, size = self.random.randint(0, len(shape)), self.pick((13, 16, 23, 24, 37))
        other = self.new([*(self.pick((1, s)) for s in shape[:at]), size, *(1 for _ in shape[at:])])
        pairs = f"{x}.unsqueeze(-1) - {x}.unsqueeze(-2)"
        return pairs if self.chance(0.15) else f"{x}.unsqueeze({at}) {self.pick('+*-')} {other}"

    def unary(self, x, shape):
        forms = (
            "X.sin(); X.tanh(); F.gelu(X); F.silu(X); X.relu(); X * 0.5; 1 - X; X.sigmoid(); X.clone(); -X"
        )
        forms += (
            "; X.clamp(-1, 1); X * X.cos(); X.abs(); X / (X * X + 1); torch.ones_like(X) + X; 2 ** X.tanh()"
        )
        return self.pick(forms.split("; ")).replace("X", x)

    def binary(self, x, shape):
        a, b = self.random.sample([x, self.partner(shape)], 2)
        forms = (f"{a} + {b}", f"{a} - {b}", f"{a} * {b}.cos()", f"torch.maximum({a}, {b})")
        return self.pick((*forms, f"torch.add({a}, {b}, alpha=2)", f"torch.addcmul({a}, {b}, {a}.sin())"))

    def permutation(self, x, shape):
        return f"{x}.permute({self.order(shape)}){self.pick(('', '', '.contiguous()'))}"

    def reshape(self, x, shape):
        at = self.random.randrange(len(shape))
        factor = self.pick([d for d in range(2, shape[at]) if shape[at] % d == 0] or [1])
        forms = [f"{x}.flatten({at}, {at + 1})"] * 3 + [f"{x}.unflatten({at}, ({factor}, -1))"] * 3
        forms += [f"{x}.reshape({[shape[d] for d in self.order(shape)]})", f"{x}.squeeze()"]
        forms.append(f"{x}.unsqueeze({at}).expand({[*shape[:at], 3, *shape[at:]]})")
        return self.pick(forms)

    def product(self, x, shape):
        size, inner, scale = self.pick(SIZES), shape[-1], shape[-1] ** -0.5
        match self.random.randrange(5):
            case 0:
                bias = self.new([size]) if self.chance(0.5) else None
                return f"F.linear({x}, {self.new([size, inner], scale=scale)}, {bias})"
            case 1:
                return f"{x} @ {self.new([*self.thinned(shape[:-2]), inner, size], scale=scale)}"
            case 2:
                return f"{x} @ {self.partner(shape)}.tanh().transpose(-1, -2) * {scale}"
            case 3:
                return f"{self.new([size, shape[-2]], scale=shape[-2] ** -0.5)} @ {x}"
        sizes = dict(zip("abcdefghij", shape, strict=False))
        left, sizes["z"] = "".join(sizes), size
        right = self.random.sample([*sizes], self.random.randint(1, min(3, len(sizes))))
        result = [k for k in sizes if k in (*left, *right) and self.chance(0.4 if k in right else 0.95)]
        self.random.shuffle(result)
        other = self.new([sizes[k] for k in right], scale=0.3)
        return f"torch.einsum('{left},{''.join(right)}->{''.join(result)}', {x}, {other})"

    def attention(self, x, shape):
        keys, batch = self.pick((shape[-2], 19, 32)), shape[:-2]
        own = (keys == shape[-2] and self.chance(0.6) for _ in "kv")
        key, value = (x if each else self.new([*batch, keys, shape[-1]]) for each in own)
        if self.chance(0.4):
            return f"F.scaled_dot_product_attention({x}, {key}, {value}, is_causal={self.chance(0.6)})"
        scores, size = f"({x} @ {key}.mT)", [*batch, shape[-2], keys]
        for _ in range(self.random.randrange(4)):
            step = self.pick(("bias", "mask", "scale"))
            if step == "mask":
                scores += f".masked_fill({self.new(self.thinned(size))} > 1, {self.pick((-1e9, -3.0))})"
            else:
                scores = f"({scores} + {self.partner(size)})" if step == "bias" else f"({scores} / 3)"
        return f"{scores}.softmax(-1) @ {value}"

    def rowwise(self, x, shape):
        dim, last = self.dim(shape), shape[-self.pick((1, 1, 2)) :]
        match self.random.randrange(5):
            case 0:
                return f"F.layer_norm({x}, {last}, {self.new(last)}, {self.new(last)}, eps=0.01)"
            case 1:
                return self.pick((f"F.rms_norm({x}, {last}, eps=0.01)", f"{x} - {x}.mean({dim}, True)"))
        return f"{x}.{self.pick(('softmax', 'softmax', 'log_softmax', 'cumsum', 'flip'))}({dim})"

    def reduction(self, x, shape):
        dim, keep = self.dim(shape), self.chance(0.3)
        dims = self.order(shape)[: self.random.randint(1, len(shape))]
        forms = [f"{x}.{op}({dims}, keepdim={keep})" for op in ("sum", "mean", "amax", "amin", "logsumexp")]
        forms += [f"{x}.var({dims}, correction=0, keepdim={keep})", f"{x}.norm(dim={dim}, keepdim={keep})"]
        forms += [f"torch.var_mean({x}, {dims}, correction=0)[{self.pick((0, 1))}]", f"{x}.sum({dim})"]
        forms += [f"{x}.max({dim}, {keep}).values", f"{x}.{self.pick(('sum', 'mean', 'max', 'min'))}()"]
        forms.append(f"({x} > 0.7123).{self.pick(('sum', 'any', 'all'))}({dim})")
        return self.pick(forms)

    def ranking(self, x, shape):
        """Noise breaks ties, whose order torch leaves open."""
        dim = self.dim(shape)
        noisy, k = f"({x} + {self.new(shape, scale=0.01)})", self.random.randint(1, min(shape[dim], 4))
        forms = [f"{noisy}.argmax({dim})", f"{noisy}.min({dim}).indices", f"{noisy}.argmin()"]
        forms += [f"{noisy}.topk({k}, {dim}, {self.chance(0.5)})[{at}]" for at in (0, 1)]
        return self.pick([*forms, f"{x}.sort({dim}).values"])

    def loss(self, x, shape):
        reduction = f"reduction='{self.pick(('mean', 'sum', 'none'))}'"
        if self.chance(0.25):
            return f"F.mse_loss({x}, {self.partner(shape)}.expand({shape}), {reduction})"
        if self.chance(0.5):
            x, shape = f"{x}.reshape(-1, {shape[-1]})", [math.prod(shape[:-1]), shape[-1]]
        weight = f"{self.new([shape[1]])}.abs()" if self.chance(0.3) else None
        labels = self.new([shape[0], *shape[2:]], classes=shape[1])
        return f"F.cross_entropy({x}, {labels}, {weight}, ignore_index=1, {reduction})"

    def cut(self, x, shape):
        at = self.random.randrange(len(shape))
        index = self.pick(("1:", ":-1", "2:-1", "-1", "-1:", "0", "::2", ":2", "3:", f"{shape[at] // 2}:"))
        view = f"{x}[{':, ' * at}{index}]"
        difference = f"{x}[{':, ' * at}1:] - {x}[{':, ' * at}:-1]"
        gathered = f"{x}.index_select({at}, {self.new([self.pick(SIZES)], classes=shape[at])})"
        return self.pick((view, view, view, difference, gathered, f"torch.mul(*{x}.chunk(2, {at})).sin()"))

    def rare_view(self, x, shape):
        dim = self.dim(shape)
        forms = [
            f"{x}.diagonal(0, 0, -1)",
            f"{x}.unfold({dim}, 2, 1)",
            f"{x}.unbind({dim})[-1]",
            f"{x}.detach()",
        ]
        forms += [
            f"{x}.split(3, {dim})[1]",
            f"{x}.movedim(0, -1)",
            f"{x}.narrow({dim}, 1, 2)",
            f"{x}.view(-1)",
        ]
        forms += [
            f"torch.broadcast_tensors({x}, {self.partner(shape)})[{self.pick((0, 1))}]",
            f"{x}.double()",
        ]
        return self.pick([*forms, f"{x}.view(torch.int64).view(torch.float64)", f"{x}.float().double()"])

    def rare_write(self, x, shape):
        at, copy = self.random.randrange(len(shape)), f"{x}.clone()"
        index = f"{self.new([3], classes=shape[at])}"
        forms = [
            f"{x}[{':, ' * at}{index}] = 2.0",
            f"{x}[{x} > 0.7123] = 0.0",
            f"{x}.zero_()",
            f"{x}.fill_(0.5)",
        ]
        forms += [f"torch.sin({self.partner(shape)}.expand({shape}).clone(), out={x})", f"{x}.cumsum_({at})"]
        forms += [f"{x}.index_add_({at}, {index}, {x}.index_select({at}, {index}))", f"{x}.tril_()"]
        forms += [f"{copy}.transpose_(0, -1)", f"{copy}.unsqueeze_(0)", f"{x}.copy_({x}.float().flip({at}))"]
        statistics = f"{self.new(shape[1:2])}, {self.new(shape[1:2])}.abs_()"
        forms.append(f"F.batch_norm({x}, {statistics}, training={self.chance(0.5)}, eps=0.01)")
        return self.pick(forms)

    def join(self, x, shape):
        dim, other = self.dim(shape), f"{self.partner(shape)}.expand({shape})"
        repeats = [self.pick((1, 1, 2)) for _ in shape]
        forms = [f"torch.{op}([{x}, {other}], {dim})" for op in ("cat", "cat", "stack")]
        forms += [f"{x}.repeat({repeats})", f"{x}.repeat_interleave(2, {dim})", f"{x}.roll(2, {dim})"]
        return self.pick(forms)

    def padding(self, x, shape):
        widths = [self.pick((0, 1, 1, 2, 3)) for _ in range(2 * self.pick((1, max(len(shape) - 2, 1))))]
        mode = self.pick(("constant", "constant", "reflect", "replicate", "circular"))
        return f"F.pad({x}, {widths}, '{mode}')"

    def mask(self, x, shape):
        rows, columns = (f"torch.arange({size}, device=DEVICE)" for size in shape[-2:])
        distance, diagonal = f"({rows}[:, None] - {columns})", self.pick((-1, 0, 0, 2))
        ones = f"torch.ones({shape[-2:]}, dtype=torch.bool, device=DEVICE)"
        forms = [f"{x}.masked_fill({ones}.triu({diagonal}), -2.0)", f"{x}.tril({diagonal})"]
        forms += [f"torch.where({distance} >= {diagonal}, {x}, 0.5)", f"{x} - {distance}.abs().double() / 8"]
        return self.pick([*forms, f"{x}.masked_fill({self.new(self.thinned(shape))} > 0, 1.0)"])

    def write(self, x, shape):
        """Through any earlier tensor, be it an input or a view."""
        at = self.random.randrange(len(shape))
        view = f"{x}[{':, ' * at}{self.pick(('1:', ':1', '::2', '0'))}]"
        other = self.partner(shape)
        other += ".clone()" if other not in self.inputs or other in self.pool else ""
        forms = [f"{x}.add_({other})", f"{x}.mul_(0.5)", f"{x}.relu_()", f"{x}.sub_({other}).tanh_()"]
        forms += [f"{view} = 0.25", f"_ = {view}.mul_(-1)", f"_ = {x}.transpose(0, -1).sin_()"]
        forms += [f"{view} = {view}.cos()", f"_ = {x}.reshape(-1).add_(1)", f"_ = {x}.contiguous().neg_()"]
        return self.pick([*forms, f"{x}.copy_({other})", f"{x}.masked_fill_({other} > 0.7123, 0.5)"])

    def noise(self, x, shape):
        mask = f"torch.ones({self.thinned(shape)}, dtype=torch.float64, device=DEVICE)"
        forms = [f"{x} * F.dropout({mask}, 0.3)", f"F.dropout({x}, 0.2)", f"{x} + torch.randn_like({x})"]
        return self.pick(
            [*forms, f"{x} * {mask}.bernoulli_(0.5)", f"{x} * torch.rand({shape[-1]}, device=DEVICE)"]
        )

    def convolution(self, x, shape):
        rank, channels = len(shape) - 2, shape[1]
        kernel = [self.pick((1, 2, 3, 3, 3, 4, 5)) for _ in range(rank)]
        groups, stride = self.pick((1, 1, 1, channels, 2)), self.pick((1, 1, 1, 2, 3))
        width, dilation = groups * self.pick((1, 2, 3, 8)), self.pick((1, 1, 1, 2))
        padding = [self.pick((0, k // 2, k // 2, k - 1)) for k in kernel]
        scale, options = (channels * math.prod(kernel)) ** -0.5, f"dilation={dilation}, groups={groups}"
        if rank not in (1, 2, 3):
            raise ValueError(rank)
        if self.chance(0.2):
            weight = self.new([channels, width // groups, *kernel], scale=scale)
            extra = self.random.randrange(stride)
            return f"F.conv_transpose{rank}d({x}, {weight}, None, {stride}, {padding}, {extra}, {options})"
        weight = self.new([width, channels // groups, *kernel], scale=scale)
        return f"F.conv{rank}d({x}, {weight}, {self.new([width])}, {stride}, {padding}, {options})"

    def resampling(self, x, shape):
        rank, kernel = len(shape) - 2, self.pick((2, 3))
        if rank not in (1, 2):
            raise ValueError(rank)
        if self.chance(0.5):
            mode = self.pick(("nearest", *(("linear",), ("bilinear", "bicubic"))[rank - 1]))
            return f"F.interpolate({x}, scale_factor={self.pick((2, 2, 2, 3))}, mode='{mode}')"
        window = f"{kernel}, {self.pick((1, 2, kernel))}, {self.pick((0, 1))}, ceil_mode={self.chance(0.3)}"
        return f"F.{self.pick(('max', 'avg'))}_pool{rank}d({x}, {window})"

    def image_norm(self, x, shape):
        groups = self.pick([d for d in range(1, shape[1] + 1) if shape[1] % d == 0])
        affine = f"{self.new([shape[1]])}, {self.new([shape[1]])}" if self.chance(0.7) else "None, None"
        instance = f"F.instance_norm({x}, None, None, {affine}, eps=0.01)"
        return instance if self.chance(0.3) else f"F.group_norm({x}, {groups}, {affine}, 0.01)"


_COMMON = "unary binary binary"
MIXES = [
    mix.split()
    for mix in (
        f"{_COMMON} widen permutation reshape product product rowwise reduction cut join mask attention",
        f"{_COMMON} widen permutation permutation reshape reshape reshape product rowwise join",
        f"{_COMMON} widen permutation reshape product rowwise cut write write write write noise attention",
        f"{_COMMON} widen permutation reshape cut rowwise write rare_write rare_write rare_view rare_view",
        f"{_COMMON} widen cut cut cut padding padding mask mask reshape permutation ranking loss",
        f"{_COMMON} convolution convolution convolution resampling resampling padding image_norm cut",
        f"{_COMMON} convolution convolution resampling image_norm write noise join permutation",
    )
]
