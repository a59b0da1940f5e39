"""Each of torch's operators, in a planned call, gives eager's results and gradients."""

import subprocess
import sys
from pathlib import Path

import pytest

_SHARDS = 8


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(_SHARDS))
def test_opinfos_samples(shard):
    """In a process of its own, as importing the samples freezes torch's flags."""
    command = [sys.executable, Path(__file__).with_name("operator_samples.py"), str(shard), str(_SHARDS)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
