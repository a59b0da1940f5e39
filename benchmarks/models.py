"""The tables of docs/models.md: each model of the test suite, eager and fitted.

python benchmarks/models.py [cpu|cuda] [--training] [part of a name ...]
"""

import sys
import time
from pathlib import Path

import torch

import snugfit

sys.path.append(str(Path(__file__).parent.parent / "integration_tests" / "support"))

from model_suite import SUITE, build, for_training, run, train

MIB = 2**20


@torch.no_grad()
def inference(device, names):
    print("| Model | eager MiB | estimate | minimum MiB | share | eager ms | half-way ms | minimum ms |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in names:
        case = build(name, device)
        eager, smallest = run(case, device), run(case, device, "min")
        half_way = run(case, device, (smallest.planned_bytes + eager.peak_bytes) // 2)
        ratio = snugfit.estimate(case.entry(), *case.arguments()).peak_bytes / eager.peak_bytes
        memory = f"{eager.peak_bytes / MIB:.1f} | {ratio:.2f} | {smallest.planned_bytes / MIB:.2f}"
        times = " | ".join(f"{each.seconds * 1e3:,.0f}" for each in (eager, half_way, smallest))
        print(
            f"| {name} | {memory} | {smallest.planned_bytes / eager.peak_bytes:.1%} | {times} |", flush=True
        )


def training(device, names):
    print("| Model | eager MiB | estimate | measured share | planning s | eager ms | fitted ms |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        case = build(name, device)
        train(case, device)
        eager = train(case, device)
        with torch.no_grad():
            arguments = case.arguments()
        ratio = snugfit.estimate(for_training(case)[0], *arguments).peak_bytes / eager.peak_bytes
        began = time.perf_counter()
        fitted = train(case, device, eager.peak_bytes // 3)
        planning = time.perf_counter() - began - fitted.seconds
        memory = f"{eager.peak_bytes / MIB:.1f} | {ratio:.2f} | {fitted.peak_bytes / eager.peak_bytes:.1%}"
        times = " | ".join(f"{each.seconds * 1e3:,.0f}" for each in (eager, fitted))
        print(f"| {name} | {memory} | {planning:.1f} | {times} |", flush=True)


def main(arguments):
    device, *parts = [each for each in arguments if each != "--training"] or ["cpu"]
    names = [name for name in SUITE if not parts or any(part in name for part in parts)]
    (training if "--training" in arguments else inference)(device, names)


if __name__ == "__main__":
    main(sys.argv[1:])
