"""Lanes order every access to the model state. A simulated card checks that, and can fail."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product
from unittest.mock import Mock, patch

import pytest
import torch

import snugfit
from offload_models import engine_of, net, tokens
from real_ranks import on_ranks
from simulated_streams import simulated_card
from snugfit._memory.curves import Point
from snugfit._memory.timeline import Timeline, Use
from snugfit_autochunk._run.pieces import PieceCopies
from snugfit_elixir_chunk._layout import ChunkLayout, Place, Places
from snugfit_elixir_chunk._offload.card import OffloadedDevice
from snugfit_elixir_chunk._planning import rates
from snugfit_elixir_chunk._planning.choice import OffloadProblem
from snugfit_elixir_chunk._planning.search import Table
from snugfit_elixir_chunk._runtime import lanes
from snugfit_elixir_chunk._runtime.balance import Balance
from snugfit_elixir_chunk._runtime.cache import Cache
from snugfit_elixir_chunk._runtime.lanes import Fence, Lane, Lanes
from snugfit_elixir_chunk._runtime.oversize import HostBlock
from spoiled_blocks import dispatches

CPU = torch.device("cpu")
STATES = [(Place.HOST, False), (Place.HOST, True), (Place.DEVICE, False)]
"""Streamed, updated by the CPU, and resident."""
ALONE = [Places(v, g, *s) for v, g, s in product(*[(Place.HOST, Place.WHOLE)] * 2, STATES)]
IN_MEMORY = (Place.HOST, Place.DEVICE, Place.WHOLE)
SHARDED = [Places(v, g, *s) for v, g, s in product(IN_MEMORY, IN_MEMORY, STATES) if Place.DEVICE in (v, g)]
ON_HOST = ALONE[:2]


@contextmanager
def forced(places, blocks):
    """Chunks take those places in turn and fill the budget, so a larger call moves them all to the host."""

    def curve(table, device_bytes, host_bytes, seconds, below=None):
        chunks = table.packing.chunks
        if max(each.nbytes for each in chunks) > table.packing.block_bytes:
            return
        chosen = tuple(islice(cycle(ON_HOST if below else places), len(chunks)))
        layout = ChunkLayout(replace(table.packing, piece=table.packing.piece * 3 // 4), chosen, blocks)
        size = 0 if below else device_bytes - beside
        timeline = Timeline().beside({Use.WEIGHTS: size})
        known = {"table": table, "device_bytes": size, "compute_seconds": seconds}
        known["with_waiting"] = Mock(return_value=timeline)
        yield Point(
            size, seconds * (1 + table.packing.block_bytes), Mock(layout=layout, timeline=timeline, **known)
        )

    def with_activations(problem, activations):
        nonlocal beside
        beside = activations.nbytes
        return original(problem, activations)

    beside, original = 0, OffloadProblem._with
    with (
        patch.object(Table, "curve", curve),
        patch.object(OffloadedDevice, "_move_state_back", lambda *args: None),
        patch.object(OffloadProblem, "_with", with_activations),
        patch.object(rates, "measure", lambda *args: rates.TransferRates(1e9, 1e9, 1e9, 1e9, 1e9, 0.0)),
    ):
        yield


class Run:
    def __init__(self, *features, layers, plan_within=None, **options):
        self.plain = net(*features, layers=layers)
        model = copy.deepcopy(self.plain)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        model = snugfit.fit(model, plan_within, fuse=True) if plan_within else model
        self.model, self.optimizer = snugfit.offload(
            model, optimizer, (tokens(),), device_budget="64MiB", host_budget="64MiB", **options
        )
        self.engine = engine_of(self.model)

    def step(self, batches=1, before_step=lambda: None, **call):
        for seed in range(batches):
            self.model(tokens(seed), **call).backward()
        before_step()
        self.optimizer.step()
        self.optimizer.zero_grad()


@contextmanager
def running(places, *features, blocks=4, layers=2, has_slow_worker=True, **options):
    with simulated_card(has_slow_worker) as card, forced(places, blocks):
        yield Run(*features, layers=layers, **options), card


def all_that_a_user_does(run):
    """Each comes right after a step, whose updates are still queued."""
    model, optimizer = run.model, run.optimizer
    run.step()
    run.step(batches=2)
    with torch.inference_mode():
        model(tokens())
    run.step(before_step=lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    with torch.no_grad():
        for weight in [each for each in model.parameters() if each.ndim == 2][::-1]:
            weight.mul_(0.9)
    run.step(skip=(1,))
    weights, state = model.state_dict(), optimizer.state_dict()
    run.step()
    model.load_state_dict(weights)
    run.step()
    optimizer.load_state_dict(state)


@pytest.mark.parametrize(
    ("features", "options"),
    [
        (("tied", "checkpointing"), {"dtype": torch.bfloat16, "max_grad_norm": 0.1}),
        (("unused",), {"has_slow_worker": False, "blocks": 2}),
    ],
    ids=["bfloat16, clipped", "float32, two blocks"],
)
def test_nothing_races_in_any_placement(features, options):
    with running(ALONE, *features, layers=6, **options) as (run, card):
        first = run.engine.layout
        assert set(first.places) == set(ALONE)
        all_that_a_user_does(run)
        assert run.engine.cache.evictions
        run.step()
        run.model(tokens(rows=5)).backward()
        assert set(run.engine.layout.places) == set(ON_HOST)
        run.step()
        run.engine.rearrange(first)  # The state comes back, while that step's updates are still queued.
        run.step()
        run.model.state_dict()
    assert not card.findings, "\n".join(card.findings)
    assert set(card.accesses) >= {"the caller", "the worker", "the default stream", *Lane.__members__}


def test_steps_give_plain_results_and_never_wait_for_the_card():
    with running(ALONE[::2] + ON_HOST) as (run, card):
        run.step()
        card.stalls.clear()
        run.step()
        run.step(batches=2)
        assert card.stalls["the caller"] == 0
        weights = run.model.state_dict()
    optimizer = torch.optim.AdamW(run.plain.parameters(), 1e-2)
    for batches in (1, 1, 2):
        for seed in range(batches):
            run.plain(tokens(seed)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not card.findings, "\n".join(card.findings)
    torch.testing.assert_close(weights, run.plain.state_dict(), atol=1e-4, rtol=0)


def test_nothing_races_when_a_plan_fetches_the_weights_and_a_dropped_wait_is_noticed():
    with running(ON_HOST, "tied", blocks=3, layers=1, plan_within="min") as (run, card):
        assert "fetch_for_loop" in run.model.plan(tokens()).code
        run.step()
        with torch.inference_mode():
            run.model(tokens())
        with dispatches() as counts:
            run.step(batches=2)
        assert run.engine.cache.evictions and not counts
        assert not card.findings, "\n".join(card.findings)
        for name in ("a fetch ignores the model", "the model ignores a fetch"):
            card.drain()
            with MUTATIONS[name]:
                run.step()
            assert any(each.startswith("race") for each in card.findings), name


def test_the_caller_may_change_streams():
    def step_on_two_streams():
        with card.stream(card.Stream(CPU)):
            run.step()
        run.step()

    with running(ALONE[::-1], layers=1) as (run, card):
        step_on_two_streams()
        assert not card.findings, "\n".join(card.findings)
        with patch.object(Lanes, "_callers_stream", lambda self: card.current_stream(CPU)):
            step_on_two_streams()
    assert card.findings[0].startswith("race")


def _on_one_of_two_ranks():
    skip = (1, 4) if torch.distributed.get_rank() else ()
    places = SHARDED[::2] + ALONE[:2] + ALONE[-3:]
    with running(places, "tied", layers=6, dtype=torch.bfloat16, max_grad_norm=0.1) as (run, card):
        run.step()
        run.step(batches=2, skip=skip)
        run.step(skip=skip, before_step=lambda: torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
        run.model.load_state_dict(run.model.state_dict())
    return card.findings, set(card.accesses)


def test_nothing_races_on_two_ranks_that_use_different_weights():
    for findings, actors in on_ranks(2, _on_one_of_two_ranks):
        assert not findings, "\n".join(findings)
        assert actors >= set(Lane.__members__)


def _without_fence(lane, at):
    def mutant(self, which, *fences, behind=Lanes.behind):
        return behind(self, which, *(each for n, each in enumerate(fences) if (which, n) != (lane, at)))

    return patch.object(Lanes, "behind", mutant)


def _not_after_the_caller(lane):
    @contextmanager
    def mutant(self, which, *fences, on=Lanes.on, **options):
        deaf = {"wait_stream": lambda other: None} if which is lane else {}
        with patch.dict(vars(self._streams[which]), deaf), on(self, which, *fences, **options):
            yield

    return patch.object(Lanes, "on", mutant)


def _jobs_that(computes, change):
    def mutant(*args, original=Lanes.in_background, **kind):
        submit = partial(original, **kind)
        return change(submit, *args) if kind["computes"] is computes else submit(*args)

    return patch.object(Lanes, "in_background", mutant)


def _wait_for_nothing(submit, self, job, *fences):
    submit(self, job, done := Fence())
    for fence in fences:
        fence.pending = done.pending


def _leave_no_fence(submit, self, job, *fences):
    submit(self, job)


MUTATIONS = {
    "a fetch ignores the update": _without_fence(Lane.FETCH, 0),
    "a fetch ignores its block": _without_fence(Lane.FETCH, 1),
    "a fetch ignores the model": _not_after_the_caller(Lane.FETCH),
    "a reduction ignores its shard": _without_fence(Lane.REDUCE, 0),
    "a reduction ignores its block": _without_fence(Lane.REDUCE, 1),
    "a reduction ignores the model": _not_after_the_caller(Lane.REDUCE),
    "an upload ignores the reduction": _jobs_that(False, _wait_for_nothing),
    "a streamed update leaves no fence": _jobs_that(False, _leave_no_fence),
    "an upload ignores its slot": patch.multiple(
        Lanes, behind=_without_fence(Lane.FETCH, 0).new, pause=lambda self, fence: None
    ),
    "an update ignores its slot": _without_fence(Lane.UPDATE, 0),
    "a download ignores its slot": _without_fence(Lane.STATE_DOWN, 0),
    "a job ignores the reduction": _jobs_that(True, _wait_for_nothing),
    "a job leaves no fence": _jobs_that(True, _leave_no_fence),
    "the model ignores a fetch": patch.object(Cache, "wait_for", lambda self, replica: None),
    "the host ignores the card": patch.object(Lanes, "finish", Lanes.join),
}


def test_each_dropped_wait_is_noticed():
    unnoticed = dict(MUTATIONS)
    # Other waits may cover all but the last reduction, so its chunk is updated each way in turn.
    for places in (ON_HOST, ON_HOST[::-1]):
        with running(places, has_slow_worker=False, blocks=2, layers=1) as (run, card):
            for name, mutation in [*unnoticed.items(), ("none", nullcontext())]:
                card.drain()
                with mutation:
                    run.step()
                    run.model(tokens())
                    run.model.state_dict()
                if any(each.startswith("race") for each in card.findings):
                    unnoticed.pop(name, None)
        assert not card.findings, "\n".join(card.findings)
    assert list(unnoticed) == []


def _is_oversize(chunk):
    return type(chunk._block) is HostBlock


def _oversize_reads_ignore_the_update(self, replica, wait_for=Cache.wait_for):
    if not _is_oversize(replica):
        wait_for(self, replica)


def _pieces_are_not_waited_for(self):
    self._pending = None


class Words(torch.nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(3001, 96), torch.nn.Linear(96, 3001, bias=False)
        self.middle = torch.nn.Linear(96, 96)
        self.head.weight = self.table.weight if is_tied else self.head.weight

    def forward(self, ids):
        return torch.nn.functional.cross_entropy(self.head(self.middle(self.table(ids))), ids.roll(1))


@contextmanager
def with_oversize_weights(is_tied, has_slow_worker, is_streamed=False, **options):
    """The budget is smaller than the table, and so than its gradient."""
    model, ids = Words(is_tied), tokens(rows=1).flatten()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    budgets = {"device_budget": int(0.9 * model.table.weight.nbytes), "host_budget": "1GiB"}
    with (
        simulated_card(has_slow_worker) as card,
        patch.object(Balance, "is_by_cpu", lambda *_: not is_streamed),
    ):
        model, _ = snugfit.offload(model, optimizer, (ids,), **budgets, **options)
        assert all(map(_is_oversize, engine_of(model).weights["table.weight"].bundle.chunks))
        assert "addressed" in model.plan(ids).code

        def step(batches=1):
            for _ in range(batches):
                model(ids).backward()
            optimizer.step()
            optimizer.zero_grad()

        yield model, step, card


@pytest.mark.usefixtures("host_of_its_own")
@pytest.mark.parametrize(
    ("is_tied", "has_slow_worker", "is_streamed", "options"),
    [(True, True, False, {"max_grad_norm": 0.1}), (False, False, False, {}), (True, False, True, {})],
)
def test_nothing_races_on_weights_and_gradients_that_go_in_pieces(
    is_tied, has_slow_worker, is_streamed, options
):
    with with_oversize_weights(is_tied, has_slow_worker, is_streamed, **options) as (model, step, card):
        step()
        step(batches=2)
        with torch.no_grad():
            model(tokens(rows=1).flatten())
        step()
        with torch.no_grad():
            model.table.weight[:3].mul_(0.9)
        step()
        model.load_state_dict(model.state_dict())
        step()
    assert not card.findings, "\n".join(card.findings)
    assert set(card.accesses) >= {
        "the default stream",
        *(Lane.__members__ if is_streamed else ["the worker"]),
    }


OVERSIZE_MUTATIONS = {
    "a read ignores the update": patch.object(Cache, "wait_for", _oversize_reads_ignore_the_update),
    "its update ignores the sum": patch.object(lanes, "_sleep", lambda pending: None),
    "a gradient's pieces are not waited for": patch.object(PieceCopies, "wait", _pieces_are_not_waited_for),
}


@pytest.mark.usefixtures("host_of_its_own")
def test_each_dropped_wait_for_such_a_weight_is_noticed():
    noticed = []
    with with_oversize_weights(is_tied=True, has_slow_worker=False) as (_, step, card):
        for name, mutation in [("none", nullcontext()), *OVERSIZE_MUTATIONS.items()]:
            card.drain()
            with mutation:
                step()
                step()
            noticed += [name] * any(each.startswith("race") for each in card.findings)
    assert noticed == list(OVERSIZE_MUTATIONS)


def test_other_faults_are_noticed():
    with simulated_card() as card:
        side = Lanes(CPU)
        here, there = (side.zeros(4, torch.float32, on_host=on_host) for on_host in (False, True))
        here.add_(there)
        assert "mixes host and device memory" in card.findings[0]
        card.drain()
        temporary = here + 1
        with side.on(Lane.UPDATE, fence := Fence()):
            here.copy_(temporary)
        del temporary
        assert "is freed while" in card.findings.pop()
        side.finish(fence)
        there.numpy()[0] = 1
        there.sum()
        assert "did not see" in card.findings.pop()
    assert not card.findings, "\n".join(card.findings)
