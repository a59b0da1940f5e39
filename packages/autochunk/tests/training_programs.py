"""Random small modules to train, each a function of its seed, and the check of a step against eager's."""

import math
import re
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

import snugfit

from .checks import _strides, assert_close
from .programs import MIXES, _copy, _Grower, viewed

# A `leaf` and a `result` are arguments that need a gradient; the second is not a leaf, so it may be written.
ROLES = ("weight",) * 7 + ("frozen", "buffer", "data", "leaf", "result", "result")


class Program(torch.nn.Module):
    """`tensors` maps each argument of the function `program` in `source` to its role and its value."""

    def __init__(self, source, tensors, device="cpu", views=()):
        super().__init__()
        scope = {"torch": torch, "F": F, "inf": math.inf, "DEVICE": device}
        exec(compile(source, "<program>", "exec"), scope)
        self.function, self.names = scope["program"], [*tensors, *views]
        for name, (role, value) in tensors.items():
            if role in ("weight", "frozen"):
                setattr(self, name, torch.nn.Parameter(_copy(value, device), role == "weight"))
            elif role == "buffer":
                self.register_buffer(name, _copy(value, device))

    def forward(self, **given):
        return self.function(*(given[name] if name in given else getattr(self, name) for name in self.names))


@dataclass
class Case:
    source: str
    tensors: dict
    device: str = "cpu"
    seeds: tuple = ((0,),)
    """For each backward pass: the outputs that get a gradient, counted among those that require one."""
    accumulates: bool = False
    reads_inputs: bool = False
    """After the call, the caller also differentiates through the tensors that it may have written."""
    views: dict = field(default_factory=dict)
    """More arguments, each an expression of the others."""

    def __str__(self):
        notes = [
            f"# {name}: {role} {tuple(x.shape)} {x.stride()}" for name, (role, x) in self.tensors.items()
        ]
        return "\n".join(
            [
                *notes,
                f"# {self.views}",
                f"# seeds {self.seeds}, accumulates {self.accumulates}, reads inputs {self.reads_inputs}",
                self.source,
            ]
        )

    def model(self):
        return Program(self.source, self.tensors, self.device, self.views)

    def start(self, model):
        """Resets `model`. Returns its arguments, and every tensor that may get a `.grad`."""
        arguments, leaves = {}, {}
        for name, (role, value) in self.tensors.items():
            if role in ("weight", "frozen", "buffer"):
                leaves[name] = getattr(model, name).detach_().requires_grad_(role == "weight")
                leaves[name].detach().copy_(value)
            else:
                leaves[name] = _copy(value, self.device).requires_grad_(role != "data")
                arguments[name] = leaves[name].clone() if role == "result" else leaves[name]
            is_added = self.accumulates and leaves[name].requires_grad
            leaves[name].grad = torch.ones_like(leaves[name]) if is_added else None
        return arguments | viewed(self.views, leaves | arguments), leaves


def random_case(seed, device="cpu", kind=None):
    grower = (kind or _TrainingGrower)(seed)
    while not grower.grown():
        grower = type(grower)(grower.random.getrandbits(48))
    case, draw = grower.case(), grower.random
    subsets = [
        draw.sample(range(-4, 4), draw.choice((1, 2, 8, 8))) for _ in range(draw.choice((1, 1, 1, 1, 2)))
    ]
    return replace(
        case, device=device, seeds=subsets, accumulates=grower.chance(0.4), reads_inputs=grower.chance(0.15)
    )


@dataclass
class Step:
    outputs: list
    gradients: dict
    state: dict
    peak_bytes: int
    next_draw: float
    is_foreseen: bool
    """The one backward pass started from the outputs that a plan expects."""


def take_step(case, model, run, cotangents):
    """`cotangents` has one for each output. It is filled where it is empty, which spoils the peak."""
    arguments, leaves = case.start(model)
    torch.manual_seed(0)
    with snugfit.watch(device=case.device) as usage:
        outputs = [*run(**arguments), *[*arguments.values(), *model.buffers()] * case.reads_inputs]
        cotangents += [] if cotangents else map(_cotangent, outputs)
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[0].requires_grad]
        passes = [[pairs[at] for at in sorted({at % len(pairs) for at in each})] for each in case.seeds]
        torch.autograd.backward(*zip(*passes[0], strict=True), retain_graph=len(passes) > 1)
    for each in passes[1:]:
        torch.autograd.backward(*zip(*each, strict=True))
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.is_leaf}
    next_draw = torch.rand((), device=case.device).item()
    state = {name: each.detach().clone() for name, each in {**leaves, **arguments}.items()}
    sharing = _sharing([*leaves.values(), *arguments.values(), *outputs])
    outputs = [(each.detach().clone(), each.requires_grad) for each in outputs]
    is_plain = len(passes) == 1 and len(passes[0]) == len(pairs) and not case.reads_inputs
    is_foreseen = is_plain and (len(pairs) == 1 or all(x.numel() > 1 for x, _ in pairs))
    return Step(outputs, gradients, state | {"sharing": sharing}, usage.peak_bytes, next_draw, is_foreseen)


def _cotangent(output):
    values = torch.arange(output.numel(), device=output.device).mul(1.7).cos() + 0.3
    values = values * (0.8 + 0.6j) if output.is_complex() else values
    return values.reshape(output.shape).to(output.dtype) if output.requires_grad else None


def _sharing(tensors):
    pointers = [each.untyped_storage().data_ptr() for each in tensors if each is not None and each.numel()]
    return torch.tensor([pointers.index(pointer) for pointer in pointers])


def assert_same(found, expected, with_same_rng, is_rounded):
    assert [flag for _, flag in found.outputs] == [flag for _, flag in expected.outputs], "requires_grad"
    present = [
        [name for name, each in step.gradients.items() if each is not None] for step in (found, expected)
    ]
    assert present[0] == present[1], "other tensors have a gradient"
    sharing = _sharing(found.gradients.values())
    assert len(set(sharing.tolist())) == len(sharing), "gradients share memory"
    pairs = {f"{name}.grad": (found.gradients[name], expected.gradients[name]) for name in present[0]}
    pairs |= {f"output {at}": (each[0], expected.outputs[at][0]) for at, each in enumerate(found.outputs)}
    pairs |= {name: (each, expected.state[name]) for name, each in found.state.items()}
    for name, (ours, theirs) in pairs.items():
        try:
            if with_same_rng:
                assert_close(
                    *(
                        each.float() if is_rounded and each.is_floating_point() else each
                        for each in (ours, theirs)
                    )
                )
            assert not name.endswith(".grad") or not ours.numel() or _strides(ours) == _strides(theirs)
        except AssertionError as error:
            error.add_note(f"in {name}")
            raise
    assert not with_same_rng or found.next_draw == expected.next_draw, (
        "the generator is left in another state"
    )


class Checker:
    def __init__(self, case):
        self.case, self._cotangents, twin = case, [], case.model()
        take_step(case, twin, twin, self._cotangents)
        self.eager = take_step(case, twin, twin, self._cotangents)

    def estimate(self):
        model = self.case.model()
        return snugfit.estimate(model, (), self.case.start(model)[0]).peak_bytes

    def plan(self, budget, **options):
        model = self.case.model()
        fitted = snugfit.fit(model, budget, **options)
        return model, fitted, fitted.plan(**self.case.start(model)[0])

    def _callers_bytes(self, model, step):
        """After the call's own backward pass, autograd spreads each view's gradient over its base."""
        arguments = self.case.start(model)[0]
        views = [arguments[name] for name in self.case.views if arguments[name].requires_grad]
        results = [each for each, _ in step.outputs]
        return (
            sum(x.nbytes for x in (*results, *views))
            + max((x._base.nbytes for x in views if x._base is not None), default=0)
            if views
            else 0
        )

    def check(self, budget, **options):
        """Returns the plan."""
        model, fitted, plan = self.plan(budget, **options)
        try:
            found = take_step(self.case, model, fitted, self._cotangents)
            assert_same(
                found, self.eager, "Dropout is split" not in plan._report, ".float()" in self.case.source
            )
            # Any other backward pass has a plan of its own, unless the model runs as it is.
            is_planned = "yield" in plan.code and not self.case.reads_inputs
            bound = plan.peak_bytes if found.is_foreseen else budget if is_planned else math.inf
            bound = max(bound, self._callers_bytes(model, found))
            assert found.peak_bytes <= bound, f"measured {found.peak_bytes}, planned {plan.peak_bytes}"
            assert plan.peak_bytes <= budget
        except snugfit.BudgetError as refusal:
            assert "start over" in str(refusal)
            assert not self.eager.is_foreseen
        except Exception as error:
            error.add_note(f"budget {budget} {options}\n{self.case}\n{plan.code}")
            raise
        return plan


class _TrainingGrower(_Grower):
    """It also leaves out a step after which autograd refuses the backward pass, or gives no finite one."""

    def __init__(self, seed):
        super().__init__(seed)
        self.roles, self.layers = {}, self.pick((1,) * 6 + (2, 4))
        self.leaves, self.mixes = {}, [[*mix, *self.pick(_EXTRAS).split()] for mix in MIXES]

    def grown(self):
        with torch.random.fork_rng(devices=[]):
            self.grow()
            self.results += [self.pick([*self.inputs])] * self.chance(0.1)
            if self.chance(0.4):
                terms = (f"{each}.double().sin().mean()" for each in self.results)
                self.results = [" + ".join(terms), *[f"{self.results[0]}.detach()"] * self.chance(0.2)]
            self.new([3] * self.chance(0.5))
            case = self.case()
            try:
                model = case.model()
                arguments, leaves = case.start(model)
                return _is_trainable(model(**arguments), leaves.values())
            except (RuntimeError, ValueError, TypeError):
                return False

    def case(self):
        tensors = {name: (self.roles[name], x) for name, x in self.inputs.items()}
        return Case(self.source(), tensors, views=self.views)

    def new(self, shape, classes=None, scale=1.0, role=None):
        shape = list(shape)
        tied = [
            name for name, x in self.inputs.items() if list(x.shape) == shape and self.roles[name] == "weight"
        ]
        if tied and classes is None and role is None and self.chance(0.15):
            return self.pick(tied)
        name = super().new(shape, classes, scale)
        self.roles[name] = role or self.pick(ROLES if classes is None else ("data", "buffer"))
        self._bind(name)
        return name

    def _bind(self, name):
        leaf = _copy(self.inputs[name]).requires_grad_(self.roles[name] in ("weight", "leaf", "result"))
        self.leaves[name], self.scope[name] = leaf, leaf.clone() if self.roles[name] == "result" else leaf

    def attempt(self, kind):
        before = dict(self.inputs), list(self.lines), list(self.pool), list(self.results)
        views = dict(self.views)
        if super().attempt(kind):
            tensors = [self.scope[each] for each in (*self.pool, *self.inputs)]
            if _is_trainable(tensors, self.leaves.values()):
                used = set(re.findall(r"x\d+", f"{self.lines[-1]} {self.views}")).union(before[0])
                self.inputs = {name: x for name, x in self.inputs.items() if name in used}
                return True
        self.inputs, self.lines, self.pool, self.results = before
        for name in self.inputs:
            self._bind(name)
        self.views = views
        self.scope.update(viewed(views, self.scope))
        exec("\n".join(self.lines), self.scope)
        return False

    def rare_view(self, x, shape):
        """A write into windows that overlap has no defined result."""
        return re.sub(r"(unfold\(.*), 1\)", r"\1, 2)", super().rare_view(x, shape))

    def unseen(self, x, shape):
        """Steps that autograd does not follow."""
        other, view = self.partner(shape), f"{x}[{':, ' * self.random.randrange(len(shape))}1:]"
        target = self.pick((x, x, view, f"{x}.mT", other))
        forms = [f"with torch.no_grad(): _ = {target}.mul_(0.5)", f"_ = {target}.detach().add_(1)"]
        forms += [f"_ = {x}.detach().mul_({other})", f"{x} + ({x}.tanh() - {x}).detach()"]
        forms += [f"{x} * torch.no_grad()(lambda: {other}.sin())()"]
        forms += [f"torch.no_grad()(lambda: torch.enable_grad()(lambda: {x} * 2)())()"]
        forms += [f"{x} * {other}.detach()", f"{x} + {other}.data", f"{x}.detach().add_({other})"]
        forms += [f"_ = {self.new(shape, role='buffer')}.data.lerp_({x}.data, 0.1)"]
        forms += [f"with torch.no_grad(): _ = {self.new(shape, role='buffer')}.copy_({x})"]
        forms += [f"{x} * {self.new(shape, role='weight')}.data.clamp_(-1, 1)"]
        forms += [f"{x} + {self.new(shape, role='data')}.add_({x})", f"{x} + {x}.detach().requires_grad_()"]
        return self.pick(forms)

    def scatter(self, x, shape):
        at, other = self.random.randrange(len(shape)), f"{self.partner(shape)}.expand({shape})"
        index, lead = f"torch.arange({shape[at]}, device=DEVICE).flip(0)[:2]", ":, " * at
        forms = [f"{x}[{lead}{index}] = {other}[{lead}:2] * 2", f"_ = {x}.diagonal(0, 0, -1).mul_(2)"]
        forms += [
            f"{x}[{lead}0] = {other}[{lead}-1] * 1",
            f"_ = {x}[{lead}1:].add_({other}[{lead}:-1].sin())",
        ]
        forms += [f"_ = {x}.flatten()[1::3].zero_()", f"_ = {x}.movedim(0, -1)[0].copy_({x}.sum())"]
        forms += [f"_ = {x}.unfold({at}, 2, 2).mul_(3)", f"_ = {x}.narrow({at}, 0, 1).fill_({other}.mean())"]
        forms += [f"torch.zeros_like({x}).index_add_({at}, {self.new([shape[at]], classes=shape[at])}, {x})"]
        forms += [f"{x}.new_zeros({shape}).scatter_add_({at}, {self.new(shape, classes=shape[at])}, {x})"]
        forms += [
            f"{x}.gather({at}, {self.new(shape, classes=shape[at])})",
            f"{x}.new_empty({shape}).copy_({x})",
        ]
        forms += [f"{x}[{lead}{self.new([5], classes=shape[at])}]", f"{x}.clone().addcmul_({x}, {other})"]
        forms += [f"torch.cat([{x}[{lead}:0], {x}], {at})", f"{x} + {x}[{lead}:0].sum()"]
        forms += [f"{x} + torch.cos({other}.detach(), out={self.new(shape, role='buffer')})"]
        forms += [f"{x} + F.embedding({self.new(shape[:-1], classes=5)}, {self.new([5, shape[-1]])})"]
        forms += [f"{x} * {self.new(shape[::-1])}.permute({list(range(len(shape)))[::-1]})"]
        return self.pick([*forms, f"{x}.clone().{self.pick(('exp_', 'sigmoid_', 'square_', 'abs_'))}()"])

    def draw(self, x, shape):
        forms = [f"F.dropout({x}, 0.3, inplace=True)", f"F.dropout({x}, 0.4)", f"F.dropout2d({x}, 0.3)"]
        forms += [f"{x} * torch.empty_like({x}).{each}_()" for each in ("uniform", "normal", "bernoulli")]
        forms += [
            f"F.alpha_dropout({x}, 0.2, True)",
            f"F.rrelu({x}, training=True)",
            f"F.gumbel_softmax({x})",
        ]
        forms += [f"{x} * torch.bernoulli({x}.sigmoid())", f"{x}[torch.randperm({shape[0]}, device=DEVICE)]"]
        forms += [
            f"F.scaled_dot_product_attention({x}, {x}, {x}, dropout_p=0.2)",
            f"_ = torch.rand_like({x})",
        ]
        return self.pick(forms)

    def statistics(self, x, shape):
        mean, variance = (self.new(shape[1:2], role="buffer") for _ in "mv")
        for each in (self.inputs, self.scope):
            each[variance].abs_()
        affine = self.pick((f"{self.new(shape[1:2])}, {self.new(shape[1:2])}", "None, None"))
        op = self.pick(("batch_norm", "batch_norm", "instance_norm"))
        return f"F.{op}({x}, {mean}, {variance}, {affine}, {self.chance(0.8)}, 0.2, 0.01)"

    def several(self, x, shape):
        dim = self.dim(shape)
        forms = [f"torch.mul(*torch.{op}({x}, {dim}, correction=0))" for op in ("var_mean", "std_mean")]
        forms += [f"sum({x}.unbind({dim})[::2])", f"torch.cat({x}.split(2, {dim})[::-1], {dim})"]
        forms += [f"torch.add(*{x}.aminmax(dim={dim}))", f"{x}.cummax({dim}).values", f"F.glu({x}, {dim})"]
        forms += [f"torch.fft.rfft({x}).real", f"F.normalize({x}, dim={dim})", f"{x}.logcumsumexp({dim})"]
        return self.pick(
            [*forms, f"torch.add(*torch.view_as_real(torch.complex({x}, {x}.cos())).unbind(-1))"]
        )


def _is_trainable(outputs, leaves):
    outputs = [each for each in outputs if each.requires_grad]
    leaves = [each for each in leaves if each.requires_grad]
    if not outputs:
        return False
    try:
        found = torch.autograd.grad(outputs, leaves, list(map(_cotangent, outputs)), True, allow_unused=True)
    except RuntimeError:
        return False
    return all(each is None or (each.abs() < 1e6).all() for each in found)


_EXTRAS = [
    "",
    "unseen unseen unseen unseen write write",
    "scatter scatter scatter scatter scatter write",
    "draw draw statistics statistics several several",
    "unseen unseen scatter scatter draw statistics several write rare_write rare_view",
]
