"""The whole sweep: samples, their measurement and the comparison, each in other processes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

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
    paths = sorted((folder / device).iterdir())
    with ProcessPoolExecutor(len(paths), get_context("spawn")) as pool:
        return [each for own in pool.map(_compared, paths) for each in own]


def _compared(path):
    """It changes torch's settings, so it gets a process of its own."""
    return [compare(each) for _, own in batches(path) for each in own]
