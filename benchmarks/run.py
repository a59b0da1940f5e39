"""snugfit beside what a user gets today, on a GPU, in one run.

python benchmarks/run.py [--write] [--records FILE] [workload ...]

The ways plan and compile in processes side by side, and are then timed one at a time on an idle card.
"""

import argparse
import gc
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import measure
import report
import torch
from workloads import WORKLOADS

from snugfit._hardware.calibration import calibrate

OFFLOAD = "offload"
_OFFLOAD_ROWS = "deepspeed", "snugfit-9"


def _parts(name: str) -> list[str]:
    workload = WORKLOADS[name]
    return ["peers", "snugfit", *["compiled"] * workload.compiles, *["apart"] * bool(workload.apart)]


def _makers(name: str, part: str, case: Any) -> dict[str, Callable[[], measure.Prepared]]:
    workload = WORKLOADS[name]
    if part in ("snugfit", "compiled"):
        budgets = workload.budgets_mib[: 1 if part == "compiled" else None]
        return {f"{part} {each}": partial(measure.fitted, case, each, part == "compiled") for each in budgets}
    peers = {"eager": lambda: case.model, **case.peers}
    chosen = [each for each in peers if (each in workload.apart) == (part == "apart")]
    return {each: lambda each=each: measure.prepared(case, each, peers[each]()) for each in chosen}


def _work(name: str, part: str, path: Path, built: Any, ready: Any, turn: Any) -> None:
    def note(record: measure.Record) -> None:
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps({"workload": name, **record}), file=file)

    workload, ways, began = WORKLOADS[name], [], time.monotonic()
    torch.manual_seed(0)
    torch.set_grad_enabled(workload.trains)
    torch._dynamo.config.recompile_limit = 64
    # It has the card's rates, and no other process's plans, which would hide the time to plan.
    rates = os.environ["SNUGFIT_CACHE_DIR"]
    os.environ["SNUGFIT_CACHE_DIR"] = shutil.copytree(rates, f"{rates}-{name}-{part}")
    try:
        try:
            case = workload.case()
        finally:
            built.wait()  # First calls may fill the card.
        if part == "apart":  # Before anything is patched.
            with turn:
                reference = measure.reference_of(case)
        for title, make in _makers(name, part, case).items():
            try:
                ways.append(make())
                print(f"{name}: {title} is ready after {time.monotonic() - began:.0f} s", file=sys.stderr)
            except Exception as error:
                traceback.print_exc()
                note({"way": title, "failure": f"{type(error).__name__}: {str(error).splitlines()[0]}"})
        gc.collect()
        gc.freeze()
    finally:
        ready.wait()
    with turn:
        reference = reference if part == "apart" else measure.reference_of(case)
        if part == "peers":
            floor = measure.floor_seconds(case, workload.dtype, reference)
            note(
                {
                    "floor_seconds": floor,
                    "title": workload.title,
                    "card": torch.cuda.get_device_name(),
                    "torch": torch.__version__,
                }
            )
        for record in measure.measured(ways, reference):
            note(record)


def _run(names: list[str], path: Path) -> bool:
    context = multiprocessing.get_context("spawn")
    jobs = [(name, part) for name in names for part in _parts(name)]
    shared = path, context.Barrier(len(jobs)), context.Barrier(len(jobs)), context.Lock()
    processes = [context.Process(target=_work, args=(*job, *shared)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return not any(process.exitcode for process in processes)


def _batches(names: list[str]) -> list[list[str]]:
    """All the models, and eager's training step beside them, need more than 80 GB."""
    if torch.cuda.get_device_properties(0).total_memory > 120 << 30:
        return [names]
    return [[name for name in names if WORKLOADS[name].trains == trains] for trains in (False, True)]


def main() -> None:
    known = [*WORKLOADS, OFFLOAD]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=", ".join(known))
    parser.add_argument("--records", type=Path, help="add the measurements to this file of JSON lines")
    parser.add_argument("--write", action="store_true", help="put the tables and the plot into docs/")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload is named {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA device, and torch finds none")
    names, all_ran = options.workloads or known, True
    with tempfile.TemporaryDirectory() as folder:
        path = options.records or Path(folder, "records.jsonl")
        path.touch()
        os.environ.update(TRITON_CACHE_DIR=f"{folder}/triton", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        os.environ.update(SNUGFIT_CACHE_DIR=tempfile.mkdtemp(dir=folder), SNUGFIT_DISABLE_CACHE="0")
        for _ in range(3):  # As a user's first plans do, on an idle card, until its clock is steady.
            calibrate(torch.device("cuda", 0), 1 << 30)
        for batch in filter(None, _batches([name for name in names if name != OFFLOAD])):
            all_ran &= _run(batch, path)
        if OFFLOAD in names:
            command = [sys.executable, Path(__file__).with_name("offload.py"), f"--records={path}"]
            all_ran &= not subprocess.run([*command, *_OFFLOAD_ROWS]).returncode
        report.show(path, options.write)
    sys.exit(not all_ran)


if __name__ == "__main__":
    main()
