"""Training state resumes on any world size, budget and dtype, and a bad checkpoint changes nothing."""

import errno
import hashlib
import json
import os
import pickle
import re
import shutil
import signal
import tracemalloc
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close

import snugfit
from checkpoint_runs import ROOMY, Run, Small, run_of_version_1, small, state_of, train_small
from full_disk import files_of_at_most
from offload_models import engine_of, tight_budget, tokens
from real_ranks import on_ranks
from snugfit import SnugfitError
from snugfit_elixir_chunk import load_training_state, save_training_state

ROOT = Path(__file__).parents[1]
VERSION_1 = ROOT / "packages/elixir-chunk/tests/fixtures/training-state-v1"
VERSION_2 = VERSION_1.with_name("training-state-v2")
MANIFEST = "snugfit-training-state.json"
TIGHT, MIB = "520KiB", 1 << 20


def assert_same(one, other):
    assert_close(one, other, rtol=0, atol=0)


def only_where(condition, patch):
    return patch if condition else nullcontext()


def resume(source, target, budget):
    run = Run(budget, seed=1).train(1)
    run.model(run.batch())  # The cache now holds weights that the load replaces.
    loaded = run.load(source).state
    return loaded, run.train(2).save(target).state


def resume_and_fail_on_one_rank(source, target, budget):
    result, rank = resume(source, target, budget), dist.get_rank()
    pair, path = train_small(*small(), range(1)), target.parent / "small"
    pair[0].seen += rank
    save_training_state(path, *pair, extra=rank or "of rank 0")
    files, before = sorted(path.rglob("*")), state_of(*train_small(*pair, range(1)))

    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left"))
    for failing in (0, 1):
        with only_where(rank == failing, full), pytest.raises(SnugfitError, match=r"not saved.*No space"):
            save_training_state(path, *pair)
    with pytest.raises(SnugfitError, match=r"`extra` cannot be stored.*On rank 0"):
        save_training_state(path, *pair, extra=pair[0].weight)
    with pytest.raises(SnugfitError, match=r"shared file system.*On rank 1"):
        save_training_state(target.parent / "elsewhere" if rank else path, *pair)
    dist.barrier()
    assert sorted(path.rglob("*")) == files

    for wrong, message in ((target, "different checkpoints"), (path / "nothing", r"missing.*On rank 1")):
        with pytest.raises(SnugfitError, match=message):
            load_training_state(wrong if rank else path, *pair)
    refusal = mock.patch.object(type(pair[0]._fitted_model), "set_extra_state", side_effect=[KeyError, None])
    with only_where(rank == 1, refusal), pytest.raises(SnugfitError, match=r"KeyError.*On rank 1"):
        load_training_state(path, *pair)
    for file in (each for each in files if each.is_file()):
        for is_damaged in (True, False):
            dist.barrier()
            if rank == 0:
                file.write_bytes(flipped(file.read_bytes()))
            dist.barrier()
            if is_damaged:
                with pytest.raises(SnugfitError, match=f"{file.name} does not match its checksum"):
                    load_training_state(path, *pair)
    assert_same(state_of(*pair), before)
    assert load_training_state(path, *pair) == "of rank 0"
    assert pair[0].seen == 2
    return result


def flipped(data, at=None):
    changed = bytearray(data)
    changed[len(data) // 2 if at is None else at] ^= 1
    return bytes(changed)


def test_a_run_continues_across_world_sizes_and_budgets(tmp_path):
    plain, path = Run().train(2), tmp_path / "run"
    saved = Run(ROOMY).train(2).save(path).state
    for launch in (
        lambda: on_ranks(4, resume, path, path, ROOMY),
        lambda: on_ranks(2, resume_and_fail_on_one_rank, path, path, TIGHT),
        lambda: [resume(path, path, TIGHT)],
    ):
        results, expected = launch(), plain.train(2).state
        for loaded, continued in results:
            assert_same(loaded, saved)
            assert_close(continued, expected, rtol=1e-4, atol=1e-5)
        saved = results[0][1]
    assert len(list(path.iterdir())) == 2


def test_masters_survive_every_change_of_dtype(tmp_path, device):
    dtypes = torch.bfloat16, None, torch.float16
    runs = [Run(ROOMY, seed, device, dtype=dtype) for seed, dtype in enumerate(dtypes)]
    saved = runs[0].train(2).save(tmp_path).save(tmp_path / "first").state
    assert not torch.equal(saved[0]["embed.weight"], saved[0]["embed.weight"].bfloat16().float())
    uninterrupted = runs[0].train(2).state
    for run in (*runs[1:], runs[0]):
        # Only a frozen weight has no master, and float16 may round it.
        assert_close(run.load(tmp_path).save(tmp_path).state, saved, rtol=0, atol=1e-7)
        weight = run.model.embed.weight
        assert_same(weight.detach().clone().cpu(), saved[0]["embed.weight"].to(weight.dtype))
        assert_same(run.state[0]["embed.weight"], saved[0]["embed.weight"])
    assert_close(runs[0].load(tmp_path / "first").train(2).state, uninterrupted, rtol=0, atol=0)


def test_a_load_leaves_nothing_of_the_run_before_it(tmp_path):
    settings = {"kind": torch.optim.SGD, "lr": 0.1, "momentum": 0.9, "dampening": 0.5}
    pair = small(**settings)
    save_training_state(tmp_path, *pair)
    expected = state_of(*train_small(*pair, range(2)))
    stale = pair[0](torch.ones(1, 23, requires_grad=True))
    assert load_training_state(tmp_path, *pair) is None
    assert pair[0].weight.grad is None
    assert pair[1].state_dict()["state"] == {}
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    assert_same(state_of(*train_small(*pair, range(2))), expected)


@pytest.mark.filterwarnings("ignore:Validating sparse", "ignore:Sparse invariant")
def test_awkward_tensors_and_settings(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = Small()
        model.empty, model.scalar = nn.Parameter(torch.ones(0, 2)), nn.Parameter(torch.randn(()))
        model.codes = nn.Parameter(torch.randint(99, (5,), dtype=torch.int8), requires_grad=False)
        model.register_buffer("turned", torch.randn(3, 5).T)
        model.register_buffer("expanded", torch.randn(1, 5).expand(3, 5))
        model.register_buffer("mask", torch.randn(7) > 0)
        model.register_buffer("sparse", torch.randn(3, 3).relu().to_sparse())
        model.scratch += seed
        return small(model, amsgrad=True, lr=np.float64(0.1 + seed))

    source, target = train_small(*build(0), range(2)), build(1)
    save_training_state(tmp_path, *source)
    with torch.inference_mode():
        load_training_state(tmp_path, *target)
    assert target[0].scratch.tolist() == [1, 1]
    assert_same(state_of(*train_small(*target, range(1))), state_of(*train_small(*source, range(1))))


def test_memory_stays_bounded_however_large_a_weight_is(tmp_path, device):
    model = nn.Embedding(4099, 1021, _weight=torch.linspace(-1, 1, 4099 * 1021).view(4099, 1021))
    model.register_buffer("table", torch.arange(3 * MIB, dtype=torch.int32))
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    given = model, torch.optim.SGD(model.parameters()), (tokens(device=device),)
    budget = tight_budget(*given, 1.05, dtype=torch.bfloat16)
    pair = snugfit.offload(*given, device_budget=budget, dtype=torch.bfloat16)
    for function, on_host in ((save_training_state, MIB // 16), (load_training_state, 8 * MIB + MIB // 16)):
        tracemalloc.start()
        try:
            on_card = snugfit.watch(1, device=device) if device == "cuda" else nullcontext()
            with snugfit.watch(on_host, device="cpu"), on_card:
                function(tmp_path, *pair)
            assert tracemalloc.get_traced_memory()[1] < 6 * MIB
        finally:
            tracemalloc.stop()
        assert all(torch.equal(each.cpu(), expected[name]) for name, each in model.state_dict().items())
        model.table.zero_()
        engine_of(pair[0]).bundles[0].master.zero_()


def save_until_killed(path, target, call, rank):
    """That rank gets SIGKILL as it makes its `call`th call of `target`."""
    pair, (module, name), calls = train_small(*small(), range(3)), target.split("."), []
    original = getattr(globals()[module], name)

    def fatal(*args, **kwargs):
        calls.append(args)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    with only_where(dist.get_rank() == rank, mock.patch(target, fatal)):
        save_training_state(path, *pair, extra="new")


def test_a_killed_save_leaves_a_whole_checkpoint(tmp_path):
    pair = train_small(*small(), range(1))
    save_training_state(tmp_path, *pair, extra="old")
    states = {"old": state_of(*pair), "new": state_of(*train_small(*small(), range(3)))}
    for world, moment, survivor in (
        (2, ("torch.save", 2, 0), "old"),  # Between two pieces.
        (1, ("os.replace", 1, 0), "old"),  # All is written but the manifest.
        (1, ("os.unlink", 6, 0), "new"),  # The old generation is half removed.
    ):
        with pytest.raises(AssertionError, match=r"exit codes are .*-9|Connection|Read error"):
            on_ranks(world, save_until_killed, tmp_path, *moment)
        assert len(list(tmp_path.glob("snugfit-*/"))) == 2
        assert load_training_state(tmp_path, *train_small(*pair, range(1))) == survivor
        assert_same(state_of(*pair), states[survivor])
    save_training_state(tmp_path, *pair)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_that_runs_out_of_room_names_the_cause_and_keeps_the_last_one(tmp_path):
    model = nn.Linear(128, 128)
    pair = snugfit.offload(model, torch.optim.AdamW(model.parameters()), torch.ones(128), device_budget=ROOMY)
    save_training_state(tmp_path, *pair, extra="old")
    files = sorted(tmp_path.rglob("*"))
    largest = max(each.stat().st_size for each in files)
    for limit in (100, *range(largest - 1, 2000, -9973)):
        with pytest.raises(SnugfitError, match=r"not saved.*File too large"), files_of_at_most(limit):
            save_training_state(tmp_path, *pair, extra="new")
        assert sorted(tmp_path.rglob("*")) == files
    assert load_training_state(tmp_path, *pair) == "old"


def test_a_save_removes_only_its_own_files(tmp_path):
    pair, path = small(), tmp_path / "new" / "run"
    save_training_state(path, *pair)
    (old,) = path.glob("snugfit-*/")
    copy = shutil.copytree(old, path / f"{old.name}.kept")
    (path / f"snugfit-{'0' * 16}").symlink_to(copy)
    theirs = [path / "objects.pt", old / "notes.txt", *copy.iterdir()]
    for file in theirs:
        file.touch()
    save_training_state(str(path), *pair)
    assert all(file.exists() for file in theirs)
    assert list(old.iterdir()) == [old / "notes.txt"]


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    pair = small()
    for extra, message in ((Namespace(), "holds a argparse.Namespace"), (lambda: 0, "lambda")):
        with pytest.raises(SnugfitError, match=f"`extra` cannot be stored.*{message}"):
            save_training_state(tmp_path, *pair, extra=extra)
    with pytest.raises(SnugfitError, match="was given with this model"):
        save_training_state(tmp_path, pair[0], small()[1])
    with pytest.raises(SnugfitError, match="not a URL"):
        save_training_state(tmp_path.as_uri(), *pair)
    with pytest.raises(TypeError, match=r"snugfit\.offload returned"):
        save_training_state(tmp_path, Small(), pair[1])
    pair[0].epoch = Namespace()
    with pytest.raises(SnugfitError, match="extra state of module ''"):
        save_training_state(tmp_path, *pair)
    assert not any(tmp_path.iterdir())


def assert_refused(path, pair, message):
    before = state_of(*pair), pair[0].weight._version, pair[0].weight.grad is None
    with pytest.raises(SnugfitError, match=f"nothing has changed.*{message}"):
        load_training_state(path, *pair)
    assert_same((state_of(*pair), pair[0].weight._version, pair[0].weight.grad is None), before)


def rewrite_manifest(path, change):
    content = json.loads((path / MANIFEST).read_bytes())["content"]
    change(content)
    text = json.dumps(content).encode()
    digest = hashlib.sha256(text).hexdigest().encode()
    (path / MANIFEST).write_bytes(b'{"sha256": "%s", "content": %s}\n' % (digest, text))


def test_damage_is_refused(tmp_path):
    pair, path = train_small(*small(), range(1)), shutil.copytree(VERSION_1, tmp_path / "copy")
    files = [each for each in path.rglob("*") if each.is_file()]
    assert len(files) == 5
    for file in files:
        whole = file.read_bytes()
        for data in (b"", whole[:-1], whole + b"\0", flipped(whole), flipped(whole, 0), flipped(whole, -1)):
            file.write_bytes(data)
            assert_refused(path, pair, f"damaged.*{file.name}")
        file.unlink()
        assert_refused(path, pair, f"{file.name} is missing")
        file.write_bytes(whole)

    (metadata,) = path.glob("*/.metadata")
    metadata.write_bytes(data := pickle.dumps(Namespace()))
    entry = {"nbytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    rewrite_manifest(path, lambda content: content["files"].update({".metadata": entry}))
    assert_refused(path, pair, "names argparse.Namespace")
    rewrite_manifest(path, lambda content: content.update(version=3, state=None))
    assert_refused(path, pair, "format version 3.*Upgrade")
    rewrite_manifest(path, lambda content: content.update(version=1))
    assert_refused(path, pair, "is not a manifest")
    rewrite_manifest(path, lambda content: content.update(state=json.loads("[" * 40 + "]" * 40)))
    assert_refused(path, pair, "deeper than the limit of 32 levels")
    os.truncate(path / MANIFEST, 33 * MIB)
    assert_refused(path, pair, "larger than the limit of 32.*MiB")
    (path / MANIFEST).write_bytes(b"")
    save_training_state(path, *pair, extra="over a damaged one")
    assert load_training_state(path, *pair) == "over a damaged one"


def test_a_manifest_that_went_through_windows_opens(tmp_path):
    save_training_state(tmp_path, *(pair := small()), extra="kept")
    (tmp_path / MANIFEST).write_text((tmp_path / MANIFEST).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load_training_state(tmp_path, *pair) == "kept"


def test_another_model_or_optimizer_is_refused():
    def changed(**attributes):
        model = Small()
        for name, value in attributes.items():
            setattr(model, name, value)
        return small(model)

    def split(parameters):
        return torch.optim.AdamW([{"params": [each]} for each in parameters])

    for pair, message in (
        (small(Small(22)), r"weight 'weight' is \[3, 23\] there, and \[3, 22\] here"),
        (changed(more=nn.Parameter(torch.ones(1))), "weight 'more' is only here"),
        (changed(seen=None), "buffer 'seen' is only there"),
        (changed(seen=torch.tensor(0.5)), "torch.int64 there, and torch.float32 here"),
        (changed(weight=nn.Parameter(torch.ones(3, 23), requires_grad=False)), "no room"),
        (small(kind=torch.optim.Adam), "AdamW there, Adam here"),
        (small(kind=split), "1 parameter groups there, 2 here"),
        (small(kind=lambda each: torch.optim.AdamW([next(each)])), "'frozen' is in parameter group 0 only"),
    ):
        assert_refused(VERSION_1, pair, message)


def test_version_2_opens_and_continues():
    """It holds two steps of Adafactor, whose state is not shaped as the weights are."""
    load_training_state(VERSION_2, *(pair := small(kind=torch.optim.Adafactor)))
    plain = train_small(model := Small(), torch.optim.Adafactor(model.parameters(), 0.05), range(5))
    assert_close(state_of(*train_small(*pair, range(2, 5))), state_of(*plain))


def test_version_1_opens_and_continues():
    pair = small()
    extra = load_training_state(VERSION_1, *pair)
    assert_same(extra, {"step": 2, "order": torch.tensor([2, 0, 1])})
    assert_close(state_of(*pair), state_of(*run_of_version_1()))
    expected = state_of(*train_small(*run_of_version_1(), range(2, 5)))
    assert_close(state_of(*train_small(*pair, range(2, 5))), expected)
    assert pair[1].loss_scale == 1


def test_the_loss_scale_resumes(tmp_path):
    pair, other = small(dtype=torch.float16), small(dtype=torch.float16)
    load_training_state(VERSION_1, *pair)
    save_training_state(tmp_path, *pair)
    load_training_state(tmp_path, *other)
    assert (other[1].loss_scale, engine_of(other[0]).scale.good_steps) == (2**15, 7)
    save_training_state(tmp_path, *small())
    load_training_state(tmp_path, *other)
    assert (other[1].loss_scale, engine_of(other[0]).scale.good_steps) == (2**16, 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_alone_reads_the_tensors_and_no_path_is_stored(tmp_path):
    pair = train_small(*small(), range(1))
    save_training_state(tmp_path / "private", *pair)
    (generation,) = tmp_path.glob("private/*/")
    assert not any(b"private" in each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    dcp_to_torch_save(generation, tmp_path / "flat.pt")
    flat, (weights, rows, _) = torch.load(tmp_path / "flat.pt"), state_of(*pair)
    assert_same(flat["weights/weight"].view(3, 23), weights["weight"])
    assert_same(flat["optimizer/exp_avg/weight"].view(3, 23), rows[0]["exp_avg"])


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/checkpoints.md").read_text("utf-8"), re.S)
    for first_step in (0, 4):
        exec(compile(example, "docs/checkpoints.md", "exec"), names := {"__name__": "example"})
        assert names["start"] == first_step
