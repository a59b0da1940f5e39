"""The table of docs/models.md: each model of the test suite, eager and at its smallest budget.

python benchmarks/models.py [cpu|cuda] [part of a name ...]
"""

import sys
from pathlib import Path

import torch

import snugfit

sys.path.append(str(Path(__file__).parent.parent / "integration_tests" / "support"))

from model_suite import SUITE, build, run

MIB = 2**20


@torch.no_grad()
def main(device="cpu", *parts):
    print("| Model | eager MiB | estimate | minimum MiB | share | eager ms | half-way ms | minimum ms |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in (name for name in SUITE if not parts or any(part in name for part in parts)):
        case = build(name, device)
        eager, smallest = run(case, device), run(case, device, "min")
        half_way = run(case, device, (smallest.planned_bytes + eager.peak_bytes) // 2)
        ratio = snugfit.estimate(case.entry(), *case.arguments()).peak_bytes / eager.peak_bytes
        memory = f"{eager.peak_bytes / MIB:.1f} | {ratio:.2f} | {smallest.planned_bytes / MIB:.2f}"
        times = " | ".join(f"{each.seconds * 1e3:,.0f}" for each in (eager, half_way, smallest))
        print(
            f"| {name} | {memory} | {smallest.planned_bytes / eager.peak_bytes:.1%} | {times} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
