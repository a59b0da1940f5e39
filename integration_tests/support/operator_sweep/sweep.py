"""The whole sweep: samples and their measurement in other processes, then the comparison here."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch

from operator_sweep.measuring import batches, measure
from operator_sweep.predicting import compare


def sweep(folder, device, threads=1, entries=0):
    """From so many of OpInfo's entries and of the patterns, or from all. Returns the comparisons."""
    command = [sys.executable, "-m", "operator_sweep.samples", folder / "cases.pickle", str(entries)]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    names = sorted(pickle.loads((folder / "cases.pickle").read_bytes()))
    processes = 1 if entries else max((os.cpu_count() or 1) // threads, 1)
    crashed = measure(folder / device, names, device, threads, min(processes, 12))
    assert not crashed, f"These brought the measuring process down: {crashed}"
    records = [each for path in (folder / device).iterdir() for _, own in batches(path) for each in own]
    before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    try:
        return list(map(compare, records))
    finally:
        torch.set_num_threads(before[0])
        torch._C._set_deterministic_algorithms(before[1])
