"""Free memory on made-up machines."""

from types import SimpleNamespace

import pytest
import torch

from snugfit import SnugfitError
from snugfit._hardware.host_memory import free_host_bytes
from snugfit._plan.budgets import Budget

GIB = 1 << 30
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_UNLIMITED = 9223372036854771712


def v2(folder, limit, used=0, idle=0, high="max"):
    stat = f"anon 5\nactive_file 7\ninactive_file {idle}"
    files = {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}
    return {f"{folder}/{name}": value for name, value in files.items()}


def v1(folder, limit, used=0, idle=0, above=V1_UNLIMITED):
    stat = f"inactive_file 3\nhierarchical_memory_limit {above}\ntotal_inactive_file {idle}"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"{folder}/{name}": value for name, value in files.items()}


def v1_mount(top="/", place="/sys/fs/cgroup/memory", controllers="memory"):
    return f"39 36 0:35 {top} {place} rw,relatime - cgroup cgroup rw,{controllers}\n"


# The process's groups, the mounts, the files, and the GiB that are free of the host's 900.
MACHINES = {
    "no control groups": ("", "", {}, 900),
    "no limit": ("0::/user.slice", V2, v2("sys/fs/cgroup/user.slice", "max", 5 * GIB), 900),
    "a limit above the host's memory": ("0::/", V2, v2("sys/fs/cgroup", 2000 * GIB), 900),
    "a container": ("0::/", V2, v2("sys/fs/cgroup", 8 * GIB, 5 * GIB, idle=2 * GIB), 5),
    "over its limit": ("0::/", V2, v2("sys/fs/cgroup", 8 * GIB, 9 * GIB), 0),
    "throttled": ("0::/a:b", V2, v2("sys/fs/cgroup/a:b", 8 * GIB, GIB, high=4 * GIB), 3),
    "Slurm": (
        "0::/slurm/job_7/step_0/task_0",
        V2,
        v2("sys/fs/cgroup/slurm/job_7", 32 * GIB, 2 * GIB)
        | v2("sys/fs/cgroup/slurm/job_7/step_0/task_0", "max", GIB)
        | v2("sys/fs/cgroup/slurm/job_8", GIB),
        30,
    ),
    "neighbours fill the parent": (
        "0::/pods/ours",
        V2,
        v2("sys/fs/cgroup/pods", 64 * GIB, 60 * GIB) | v2("sys/fs/cgroup/pods/ours", 32 * GIB, GIB),
        4,
    ),
    "no table of mounts": ("0::/job/step", "", v2("sys/fs/cgroup/job", 6 * GIB), 6),
    "outside its namespace": ("0::/../other", V2, v2("sys/fs/other", GIB) | v2("sys/fs/cgroup", "max"), 900),
    "Slurm, v1": (
        "5:cpu:/elsewhere\n4:memory:/slurm/job_7/step_0\n0::/",
        v1_mount(),
        v1("sys/fs/cgroup/memory", V1_UNLIMITED, 400 * GIB)
        | v1("sys/fs/cgroup/memory/elsewhere", GIB)
        | v1("sys/fs/cgroup/memory/slurm/job_7", 32 * GIB, 10 * GIB, idle=4 * GIB)
        | v1("sys/fs/cgroup/memory/slurm/job_7/step_0", V1_UNLIMITED, GIB),
        26,
    ),
    "a group inside a container, v1": (
        "4:memory:/docker/abc/worker",
        v1_mount(top="/docker/abc"),
        v1("sys/fs/cgroup/memory", 8 * GIB, GIB) | v1("sys/fs/cgroup/memory/worker", 3 * GIB, GIB),
        2,
    ),
    "a limit out of sight, v1": (
        "4:memory:/pod/abc",
        v1_mount(top="/pod/abc"),
        v1("sys/fs/cgroup/memory", V1_UNLIMITED, GIB, above=8 * GIB),
        7,
    ),
    "mounted elsewhere, with another controller": (
        "4:cpu,memory:/job",
        v1_mount(place=r"/my\040groups", controllers="cpu,memory"),
        v1("my groups/job", 5 * GIB),
        5,
    ),
}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(memberships, mounts, files):
        for name, value in {"proc/self/cgroup": memberships, "proc/self/mountinfo": mounts, **files}.items():
            if value != "":
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{value}\n")

    monkeypatch.setattr("snugfit._hardware.host_memory.ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=900 * GIB))
    return make


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_limit_sets_the_automatic_budget(name, machine):
    *description, free_gib = MACHINES[name]
    machine(*description)
    assert free_host_bytes() == free_gib * GIB
    assert 0.8 * free_gib * GIB <= Budget.parse("auto").on(torch.device("cpu")) <= free_gib * GIB


def test_a_system_that_does_not_say_asks_for_a_size(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("psutil.virtual_memory", (tmp_path / "proc/meminfo").read_text)
    with pytest.raises(SnugfitError, match="Give a size"):
        Budget.parse("auto").on(torch.device("cpu"))
    machine("", "", v2("sys/fs/cgroup", 8 * GIB))
    assert free_host_bytes() == 8 * GIB
