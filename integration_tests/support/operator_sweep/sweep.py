"""The whole sweep: samples, their measurement and the comparison, each in other processes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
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
    records = [own for path in sorted((folder / device).iterdir()) for _, own in batches(path)]
    # Comparing changes torch's settings, so even a sample gets a process of its own.
    with ProcessPoolExecutor(min(processes, 12), get_context("spawn")) as pool:
        return list(pool.map(compare, chain.from_iterable(records), chunksize=32))
