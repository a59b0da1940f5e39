"""Two ranks under `strategy="ddp"`."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import snugfit

pytest.importorskip("lightning")

from lightning_runs import Model, batches, library, outcome, trainer_for
from real_ranks import on_ranks


def on_each_rank(folder):
    class Started(library("lightning.pytorch.plugins.environments").LightningEnvironment):
        """The processes and their group exist already."""

        creates_processes_externally, main_port = True, 0

    os.environ["LOCAL_RANK"] = str(dist.get_rank())

    def options():
        strategy = library().strategies.DDPStrategy(cluster_environment=Started())
        return {"devices": 2, "strategy": strategy, "accumulate_grad_batches": 2, "gradient_clip_val": 0.05}

    close, sizes, data = {"rtol": 1e-3, "atol": 1e-4}, {"width": 256, "layers": 8}, batches(8, 31)
    assert_close(outcome(snugfit.fit(Model(), "1.5MB"), **options()), outcome(Model(), **options()), **close)
    sharded = snugfit.fit(Model(**sizes), device_budget="2MB")
    expected = outcome(plain := Model(**sizes), data, **options())
    assert_close(outcome(sharded, data, **options()), expected, **close)
    sharded.trainer.save_checkpoint(f"{folder}/last.ckpt")
    assert_close(torch.load(f"{folder}/last.ckpt")["state_dict"], plain.state_dict(), **close)
    tested = [trainer_for(**options()).test(each, data, verbose=False) for each in (sharded, plain)]
    assert_close(*tested, **close)
    return sharded.offload_plan.host_bytes, expected["losses"][-1]


@pytest.mark.slow
def test_two_ranks_learn_what_plain_ddp_does(tmp_path):
    (host_bytes, first), (_, second) = on_ranks(2, on_each_rank, str(tmp_path))
    assert host_bytes > 0 and first != second
