"""What is kept and what is made again: each solver against trying everything, then whole models."""

import itertools
import math
import random
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snugfit
from snugfit_autochunk._recompute.chain import LONGEST_REVISIT, Chain, Link, Passes, SavedSet, SetTransfer
from snugfit_autochunk._recompute.cuts import segmentations
from snugfit_autochunk._recompute.saved_sets import SavingProblem, cheapest, worth_saving
from snugfit_meta_prop._autodiff import joint


class Window:
    """Two ways to run: small and slow, or large and fast."""

    def __init__(self, draw, role):
        self.role = role
        least, fastest = draw.randint(1, 6), draw.uniform(1, 3)
        self.ways = [(least, fastest + draw.uniform(0, 2)), (least + draw.randint(0, 5), fastest)]

    def seconds(self, rooms):
        return np.array(
            [min([t for size, t in self.ways if size <= room], default=math.inf) for room in rooms]
        )


def random_chain(draw, count):
    def passes(*role):
        return Passes(Window(draw, ("first", *role)), Window(draw, ("again", *role)))

    links = []
    for at in range(count):
        sizes = [draw.randint(1, 3), draw.randint(2, 7)]
        saved_sets = [SavedSet(size, passes(at, size), Window(draw, ("back", at, size))) for size in sizes]
        links.append(Link(saved_sets, passes(at, 0), *(draw.randint(0, 2) for _ in range(3))))
    return links


def every_plan(links, start, end, held):
    """Each is a list of windows, with the bytes that are alive beside them."""
    link, is_first = links[start], end == len(links) - 1

    def forward(passes, at, held):
        if is_first:
            return passes.first, held + links[at].beside_first
        return passes.again, held + links[end].beside_revisit

    if start == end and not is_first:
        yield [(link.saved_sets[0].backward, held + link.beside_backward)]
        return
    for saved_set in link.saved_sets:
        for rest in every_plan(links, start + 1, end, held + saved_set.saved_bytes) if start < end else [[]]:
            yield [
                forward(saved_set.forward, start, held),
                *rest,
                (saved_set.backward, held + link.beside_backward),
            ]
    more = held + link.saved_sets[0].saved_bytes
    for k in range(start + 2, end + 1):
        opening = [forward(link.saved_sets[0].forward, start, held)]
        opening += [forward(links[at].passing, at, more) for at in range(start + 1, k)]
        for later, earlier in itertools.product(
            every_plan(links, k, end, more), every_plan(links, start, k - 1, held)
        ):
            yield [*opening, *later, *earlier]


@pytest.mark.parametrize("seed", range(12))
def test_the_chain_is_as_fast_as_the_best_of_all_plans(seed):
    links, budgets = random_chain(random.Random(seed), 1 + seed % 6), np.arange(51)
    plans = every_plan(links, 0, len(links) - 1, 0)
    best = np.min(
        [sum(window.seconds(budgets - beside) for window, beside in plan) for plan in plans], axis=0
    )
    chain = Chain(links, 1, 50)
    np.testing.assert_allclose(chain.seconds, best)
    assert np.isfinite(best[-1])
    assert (best[1:] <= best[:-1]).all()
    for budget in budgets[np.isfinite(best)]:
        visits = chain.visits(budget)
        assert sum(each.window.seconds([each.limit_bytes])[0] for each in visits) == pytest.approx(
            best[budget]
        )
        order = list(range(len(links)))
        assert [each.segment for each in visits if each.window.role[0] == "first"] == order
        assert [each.segment for each in visits if each.window.role[0] == "back"] == order[::-1]


def every_plan_with_moves(links, start, held, travelling=0):
    """Each is a list of windows with the bytes beside them, and the seconds that its copies add."""
    if start == len(links):
        yield [], 0.0
        return
    link, left = links[start], len(links) - start - 1
    for saved_set in link.saved_sets:
        own = [(saved_set.forward.first, held + travelling + link.beside_first)]
        own += [(saved_set.backward, held + travelling + link.beside_backward)]
        staying, copy = saved_set.saved_bytes - saved_set.movable_bytes, saved_set.copy_seconds
        ways = [(saved_set.saved_bytes, 0, 0.0), *[(staying, 0, 2 * copy)] * (left > 0)]
        if left > 1:
            hidden = sum(min(copy, seconds) for seconds in links[start + 1].hiding_seconds)
            ways += [(staying, saved_set.movable_bytes, 2 * copy - 0.95 * hidden)]
        for kept, moving, seconds in ways:
            for rest, more in every_plan_with_moves(links, start + 1, held + kept, moving):
                yield [*own, *rest], seconds + more


@pytest.mark.parametrize("seed", range(8))
def test_with_the_host_the_chain_is_as_fast_as_the_best_of_all_plans(seed, monkeypatch):
    def movable(saved_set):
        size = draw.randint(1, saved_set.saved_bytes)
        return saved_set._replace(movable_bytes=size, copy_seconds=size * 0.1)

    monkeypatch.setattr(Chain, "_revisits", lambda *_: ())
    draw, budgets = random.Random(seed), np.arange(41)
    links = [
        replace(each, saved_sets=list(map(movable, each.saved_sets)), hiding_seconds=(draw.random(), 1.0))
        for each in random_chain(draw, 2 + seed % 3)
    ]
    plans = every_plan_with_moves(links, 0, 0)
    times = (more + sum(each.seconds(budgets - beside) for each, beside in plan) for plan, more in plans)
    chain = Chain(links, 1, 40, host_price=0.0)
    np.testing.assert_allclose(chain.seconds, np.min(list(times), axis=0))
    assert (chain.seconds < Chain(links, 1, 40).seconds).any()
    for budget in budgets[np.isfinite(chain.seconds)]:
        here, visits = {}, chain.visits(budget)
        for each in visits:
            if isinstance(each, SetTransfer):
                here[each.segment] += links[each.segment].saved_sets[each.saved_set].movable_bytes * (
                    1 if each.back else -1
                )
                continue
            link, (role, _, size) = links[each.segment], each.window.role
            here.pop(each.segment, None)
            beside = link.beside_first if role == "first" else link.beside_backward
            assert each.limit_bytes == budget - beside - sum(here.values())
            assert np.isfinite(each.window.seconds([each.limit_bytes]))
            here |= {each.segment: size} if role == "first" else {}


def random_saving(draw, count):
    """Tensor 0 is the input; operation `n` makes tensor `n + 1`."""
    return SavingProblem(
        sizes=[draw.randint(1, 50) for _ in range(count + 1)],
        makers={at + 1: at for at in range(count) if draw.random() < 0.9},
        seconds=[draw.choice([0.1, 1, 30]) * draw.random() for _ in range(count)],
        reads=[set(draw.sample(range(at + 1), min(at + 1, 2))) for at in range(count)],
        needed=set(draw.sample(range(count + 1), 5)),
    )


def every_set(saving):
    """The bytes and seconds of each set of tensors from which all that is needed can be made."""
    for flags in itertools.product((False, True), repeat=len(saving.sizes)):
        wanted, seconds = set(saving.needed), 0
        for tensor in reversed(range(len(flags))):
            if tensor in wanted and not flags[tensor]:
                seconds += saving.seconds[tensor - 1] if tensor in saving.makers else math.inf
                wanted |= saving.reads[tensor - 1]
        yield sum(itertools.compress(saving.sizes, flags)), seconds


@pytest.mark.parametrize("seed", range(8))
def test_the_kept_sets_are_the_best_of_all_sets(seed):
    saving = random_saving(random.Random(seed), 9)
    everything = [each for each in every_set(saving) if each[1] < math.inf]
    for price in (0.001, 0.02, 0.3, 10):
        found = cheapest(saving, price)
        assert found.seconds + price * found.size == pytest.approx(min(t + price * b for b, t in everything))
    offered = worth_saving(saving)
    assert (offered[0].size, offered[-1].seconds) == (min(everything)[0], 0)
    for kept in offered:
        assert not any(size <= kept.size and seconds < kept.seconds - 1e-9 for size, seconds in everything)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


@pytest.fixture(scope="module")
def plan_at():
    model, x = nn.Sequential(*(Layer(256) for _ in range(6))), torch.randn(2, 2048, 256)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    eager = snugfit.estimate(model, (x,)).peak_bytes
    return lambda share: snugfit.fit(model, int(share * eager)).plan(x)


def test_cheap_operators_run_again_before_products_and_attention(plan_at):
    def counts(share):
        code = plan_at(share).code
        return [
            code.count(f"aten.{name}.default(")
            for name in ("gelu", "linear", "_scaled_dot_product_flash_attention_for_cpu")
        ]

    gelu, products, attention = counts(0.8)
    assert (gelu > 6, products, attention) == (True, 24, 6)
    gelu, products, attention = counts(0.4)
    assert (products > 24, attention) == (True, 6)


def test_attention_that_autograd_differentiates_is_kept_while_its_operands_are_remade(monkeypatch, request):
    """Torch's fused kernels run that way on CUDA. Here the CPU's is made to, with one thread's buffers."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    spelled_out, fused = joint.linearise, torch.ops.aten.scaled_dot_product_attention.default
    monkeypatch.setattr(joint, "linearise", lambda site: None if site.call.op is fused else spelled_out(site))
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Layer(32) for _ in range(4))).double(), torch.randn(1, 2048, 32).double()
    with snugfit.watch() as eager:
        expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    fitted = snugfit.fit(model, budget := int(0.4 * eager.peak_bytes))
    code = fitted.plan(x).code
    assert len(re.findall(r"= scaled_dot_product_attention_\d+__\(", code)) == 4
    assert len(re.findall(r"qkv_linear\w* = aten", code)) > 4
    with snugfit.watch(budget):
        found = torch.autograd.grad(fitted(x).sum(), list(model.parameters()))
    torch.testing.assert_close(found, expected)


def test_an_index_is_kept_and_never_chosen_again():
    class Quantised(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return x * self.weight[scores.argmax(-1)] + scores.topk(32).values

    model = nn.Sequential(*(Quantised(32, 256) for _ in range(3)))
    code = snugfit.fit(model, "min").plan(torch.randn(999, 32)).code
    forward, _, backward = code.partition(" = yield ")
    assert re.search("argmax|max.dim", forward)
    assert not re.search(r"aten\.(argmax|max.dim|topk|sort)", backward)


@pytest.mark.slow
def test_a_third_size_needs_no_search(monkeypatch):
    model, x = nn.Sequential(*(Layer(32) for _ in range(3))), torch.randn(2, 500, 32)
    fitted = snugfit.fit(model, budget := snugfit.estimate(model, (x,)).peak_bytes // 3)
    fitted.plan(x)
    fitted.plan(x[:, :433].clone())
    monkeypatch.setattr(Chain, "__init__", lambda *_: pytest.fail("it searched again"))
    shorter = x[:, :471].clone()
    with snugfit.watch(budget):
        found = torch.autograd.grad(fitted(shorter).sum(), list(model.parameters()))
    expected = torch.autograd.grad(model(shorter).sum(), list(model.parameters()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("step", [4, 2, 1])
@pytest.mark.slow
def test_more_budget_is_never_slower(step, plan_at):
    seconds = [plan_at(share).seconds for share in (0.14, 0.18, 0.24, 0.32, 0.42, 0.55, 0.7, 0.97)[::step]]
    assert seconds == sorted(seconds, reverse=True)
    assert seconds[0] > 1.1 * seconds[-1]


def test_a_deep_model_keeps_fewer_tensors_than_it_has_layers():
    model, x = (
        nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(60))),
        torch.randn(4096, 64),
    )
    model(x).sum().backward()
    expected = [weight.grad.clone() for weight in model.parameters()]
    with snugfit.watch(budget := 14 * x.nbytes):
        snugfit.fit(model, budget)(x).sum().backward()
    for weight, once in zip(model.parameters(), expected, strict=True):
        assert (weight.grad - 2 * once).norm() <= 1e-4 * once.norm()


def test_a_chain_too_long_to_revisit_is_also_cut_only_between_its_long_layers(monkeypatch):
    def layer():
        widths = [4, *[*[64] * 11, 32] * 4, 4]
        return nn.Sequential(
            *(x for a, b in itertools.pairwise(widths) for x in (nn.Linear(a, b), nn.Tanh()))
        )

    class Enough(Exception):
        pass

    def counted(program):
        raise Enough([len(segments) for segments in itertools.islice(segmentations(program), 2)])

    monkeypatch.setattr("snugfit_autochunk._recompute.orders.segmentations", counted)
    with pytest.raises(Enough) as stop:
        snugfit.fit(nn.Sequential(*(layer() for _ in range(5))), "min").plan(torch.ones(4096, 4))
    coarsest, coarse = stop.value.args[0]
    assert coarsest < LONGEST_REVISIT < coarse, (coarsest, coarse)
