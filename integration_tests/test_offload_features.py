"""Ten offloaded steps against plain AdamW on the mean of all ranks' losses, with chunks being evicted."""

import copy
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import snugfit
from offload_models import engine_of, net, tokens
from real_ranks import on_ranks
from snugfit_fx_tracing import LazyInitContext

FEATURES = [
    "accumulation",
    "clipping",
    "tied",
    "LoRA",
    "unused",
    "unused on some ranks",
    "read outside",
    "checkpointing",
    "evaluation",
    "larger batch",
    "lazy",
    "fit",
]
OTHERS = ["reentrant checkpointing", "own clipping", "meta", "uneven accumulation"]
CASES = {"nothing": (), **{name: (name,) for name in (*FEATURES, *OTHERS)}, "all": tuple(FEATURES)}
BUDGETS = {"cpu": 520_000, "cuda": 570_000}  # CUDA counts every tensor in blocks of 512 bytes.


def build(features):
    """The model, and a plain one with its values."""
    if not {"lazy", "meta"} & set(features):
        # Ranks that differ take rank 0's weights.
        return net(*features, seed=dist.get_rank(), layers=4), net(*features, layers=4)
    with (context := LazyInitContext()) if "lazy" in features else torch.device("meta"):
        model, plain = net(*features, layers=4), net(*features, layers=4)
    torch.manual_seed(1)
    (context if "lazy" in features else LazyInitContext()).lazy_init_parameters(plain)
    torch.manual_seed(1)
    return model, plain


def adamw(model):
    groups = [[each for each in model.parameters() if (each.ndim > 1) == decays] for decays in (True, False)]
    settings = [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0, "lr": 2e-2}]
    optimizer = torch.optim.AdamW(settings, lr=1e-2, eps=1e-4, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)


def batches(features, step, rank, device):
    count = 2 if "accumulation" in features else 1 + (rank + step) % 2 * ("uneven accumulation" in features)
    rows = 5 if {"larger batch", "fit"} & set(features) and step in (5, 7) else 2
    for part in range(count):
        skip = (rank % 3, 3) if "unused on some ranks" in features and step % 3 == 0 else ()
        yield tokens(100 * step + 10 * rank + part, rows, device=device), skip


def train(features, device):
    rank, world = dist.get_rank(), dist.get_world_size()
    model, plain = build(features)
    (optimizer, scheduler), (reference, its_scheduler) = adamw(model), adamw(plain.to(device))
    if "fit" in features:
        for weight in plain.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        # On CUDA, no plan for so small a batch is smaller than the model's own checkpointing.
        share = 1.0 if device == "cuda" and "checkpointing" in features else 0.9
        model = snugfit.fit(model, share * snugfit.estimate(plain, tokens(rows=5, device=device)).peak_bytes)
        plain.zero_grad()
    options = {"device_budget": BUDGETS[device], "max_grad_norm": 0.5 if "clipping" in features else None}
    model, optimizer = snugfit.offload(model, optimizer, (tokens(device=device), ()), **options)
    for step in range(10):
        losses = []
        for batch in batches(features, step, rank, device):
            (loss := model(*batch)).backward()
            losses.append(loss.item())
        for other in range(world):
            expected = [plain(*batch) for batch in batches(features, step, other, device)]
            (sum(expected) / world).backward()
            if other == rank:
                assert losses == pytest.approx([each.item() for each in expected], abs=1e-4)
        if {"clipping", "own clipping"} & set(features):
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            assert norm > 0.5
        if "own clipping" in features:
            assert_close(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5), norm, rtol=1e-4, atol=0)
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in plain.parameters()]
        for each in (optimizer, scheduler, reference, its_scheduler):
            each.step()
        if "clipping" in features:
            assert optimizer.grad_norm == pytest.approx(norm.item(), 1e-4)
        optimizer.zero_grad()
        reference.zero_grad()
        if "evaluation" in features and step % 2:
            with torch.inference_mode() if step == 3 else torch.no_grad():
                batch = tokens(step, 3, device=device)
                assert_close(model.eval()(batch), plain.eval()(batch), atol=1e-4, rtol=0)
            model.train(), plain.train()
    assert engine_of(model).cache.evictions > 10
    fresh = copy.deepcopy(plain)
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def train_each(names, device):
    warnings.simplefilter("error")
    for name in names:
        try:
            train(CASES[name], device)
        except BaseException:
            raise AssertionError(f"with {name}: {traceback.format_exc()}") from None
    return len(names)


HARDEST = ["unused on some ranks", "all"]
EASIER = [name for name in CASES if name not in HARDEST]


@pytest.mark.parametrize(
    ("world", "names"),
    [
        (1, list(CASES)),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in ((2, HARDEST), (2, EASIER), (4, list(CASES)))
        ),
    ],
    ids=["1", "2", "2, easier", "4"],
)
def test_ten_steps_match_plain_adamw(world, names, device):
    assert on_ranks(world, train_each, names, device) == [len(names)] * world
