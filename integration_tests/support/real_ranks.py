"""Runs a test's function in real processes that share a gloo group. A hang fails the test."""

import faulthandler
import gc
import multiprocessing
import os
import runpy
import tempfile
import time
import traceback
from datetime import timedelta
from importlib.util import find_spec
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

# Imported once, by the process that all ranks are forked from. An optimizer's first step imports dynamo.
_PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "snugfit_autochunk._plan.inference",
    "snugfit_autochunk._plan.training",
    "snugfit_autoparallel._runtime.sharded",
    "snugfit_autoparallel._runtime.fitted",
    "snugfit_elixir_chunk._offload.owner",
    "snugfit_fx_tracing._capture",
    "snugfit_meta_prop._analysis.propagate",
    "snugfit_kernels._fused",
]
# transformers imports torchao if it is there. That starts CUDA, which a forked process then cannot use.
if not (find_spec("torchao") and torch.cuda.device_count()):
    _PRELOADED += ["transformers.models.gpt2.modeling_gpt2", "transformers.models.llama.modeling_llama"]


def on_ranks(world, function, *args, seconds=240, dying=()):
    """`function(*args)` on each rank; it is at the top level of its file. Returns what the ranks return.

    Those in `dying` are expected to end their process with `os._exit(0)`, and return nothing.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        job = (world, folder, function.__code__.co_filename, function.__name__, bool(dying))
        torch.save(args, f"{folder}/args")
        processes = [context.Process(target=_run, args=(rank, *job), daemon=True) for rank in range(world)]
        try:
            for process in processes:
                process.start()
            running, deadline = processes, time.monotonic() + seconds
            while running and not any(each.exitcode for each in processes):
                assert wait([each.sentinel for each in running], deadline - time.monotonic()), (
                    "the ranks hang"
                )
                running = [each for each in processes if each.is_alive()]
            codes = [each.exitcode for each in processes]
        finally:
            for process in (each for each in processes if each.is_alive()):
                process.kill()
                process.join()
        results = [_load(f"{folder}/{rank}") for rank in range(world)]
    if failures := [f"Rank {rank}: {each[1]}" for rank, each in enumerate(results) if each and not each[0]]:
        raise AssertionError("\n".join(failures))
    assert codes == [0] * world, f"the ranks' exit codes are {codes}"
    silent = [rank for rank, each in enumerate(results) if each is None]
    assert silent == sorted(dying), f"ranks {silent} gave no result"
    return [each[1] for each in results if each]


def _load(path):
    try:
        return torch.load(path, weights_only=False)
    except (OSError, RuntimeError, EOFError):
        return None


def _run(rank, world, folder, path, name, some_die):
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(20_000)
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # gloo's thread spins on a lock if it preempts the holder, as it does with more ranks than cores.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        store = dist.FileStore(f"{folder}/store", world)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=world, timeout=timedelta(minutes=3)
        )
        result = runpy.run_path(path)[name](*_load(f"{folder}/args"))
        if not some_die:
            dist.barrier()
    except BaseException:
        torch.save((False, traceback.format_exc()), f"{folder}/{rank}")
        raise SystemExit(1) from None
    torch.save((True, result), f"{folder}/{rank}")
    dist.destroy_process_group()
