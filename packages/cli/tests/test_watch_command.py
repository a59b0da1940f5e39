"""`snugfit watch` on real child processes, with a mock NVML."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pynvml
import pytest
from typer.testing import CliRunner

from snugfit import SnugfitError
from snugfit_cli._app import app
from snugfit_monitor import _cards, _command

MIB = 2**20
PYTHON = [sys.executable, "-S", "-c"]
SNUGFIT = [sys.executable, "-m", "snugfit_cli", "watch"]
PRELUDE = """
import os, pathlib, signal, sys, time
def hold(mib): return b"1" * (mib << 20)
def wait_for(path):
    while not os.path.exists(path): time.sleep(0.01)
"""

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="proportional memory and adoption are Linux's"
)


def raiser(code):
    def call(*args):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(pynvml, "nvmlInit", raiser(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr(_cards, "_DRIVER_FILE", tmp_path / "nvidiactl")


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Two cards. A process "allocates" by making a file named CARD-PID-MIB, and a stranger holds 900 MiB."""
    driver = SimpleNamespace(shown=lambda pid, size: (pid, size), stranger_mib=lambda: 900)

    def held(card):
        names = (map(int, path.name.split("-")) for path in tmp_path.glob(f"{card}-*"))
        return [(pid, mib * MIB) for _, pid, mib in names] + [(2**30, driver.stranger_mib() * MIB)]

    def processes(card):
        shown = filter(None, (driver.shown(*each) for each in held(card)))
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in shown]

    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda card: "Mock",
        "nvmlDeviceGetMaxMigDeviceCount": raiser(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetComputeRunningProcesses": processes,
        "nvmlDeviceGetGraphicsRunningProcesses": processes,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=sum(size for _, size in held(card))),
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(_cards, "_in_host_namespace", lambda: False)
    return driver


@pytest.fixture(autouse=True)
def handshake(monkeypatch, tmp_path):
    """A child makes "ready" and waits for "seen", which comes after whole samples: no test races a clock."""
    monkeypatch.chdir(tmp_path)
    sample, samples = _cards.Cards.sample, []

    def sample_and_tell(self, pids):
        sample(self, pids)
        samples.extend(tmp_path.glob("ready"))
        if len(samples) > 2:
            (tmp_path / "seen").touch()

    monkeypatch.setattr(_cards.Cards, "sample", sample_and_tell)


SEEN = 'open("ready", "w").close(); wait_for("seen")'
TWO_RANKS = f"""
if os.fork() == 0:
    open(f"0-{{os.getpid()}}-200", "w").close(); open(f"1-{{os.getpid()}}-50", "w").close()
    wait_for(f"0-{{os.getppid()}}-100"); {SEEN}
else:
    open(f"0-{{os.getpid()}}-100", "w").close(); os.wait()
"""


def invoke(code, *options):
    return CliRunner().invoke(app, ["watch", *options, "--", *PYTHON, PRELUDE + code])


def watched(code, *options):
    result = invoke(code, "--json", *options)
    return result.exit_code, json.loads(result.stdout)


def gpu_mib(report):
    return [(each["peak_bytes"] / MIB, each["whole_card"]) for each in report["gpus"]]


@pytest.mark.parametrize(("budget", "code"), [("300MiB", 0), ("299MiB", 1)])
def test_each_card_has_the_sum_of_the_trees_processes(driver, budget, code):
    exit_code, report = watched(TWO_RANKS, "--budget", budget)
    assert gpu_mib(report) == [(300, False), (50, False)]
    assert (exit_code, report["over_budget"], report["returncode"]) == (code, bool(code), 0)
    assert report["host"]["budget_bytes"] is None


@pytest.mark.parametrize(
    "shown",
    [lambda pid, size: (pid + 2**24, size), lambda pid, size: None, lambda pid, size: (pid, None)],
    ids=["the host's IDs", "no processes", "no figures"],
)
def test_hidden_processes_fall_back_to_the_cards_growth(driver, shown):
    driver.shown = shown
    exit_code, report = watched(TWO_RANKS, "--budget", "250MiB")
    assert exit_code == 1 and gpu_mib(report) == [(300, True), (50, True)]
    assert "--pid=host" in report["notes"][0]


def test_on_the_host_a_strangers_growth_is_not_the_commands(driver, monkeypatch):
    monkeypatch.setattr(_cards, "_in_host_namespace", lambda: True)
    driver.stranger_mib = lambda: 5000 if os.path.exists("ready") else 900
    exit_code, report = watched(SEEN, "--budget", "1MiB")
    assert exit_code == 0 and gpu_mib(report) == [(0, False), (0, False)]


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND])
def test_a_card_that_cannot_be_read_is_not_taken_for_none(no_gpu, monkeypatch, error):
    _cards._DRIVER_FILE.touch()
    monkeypatch.setattr(pynvml, "nvmlInit", raiser(error))
    result = invoke('open("ran", "w")', "--budget", "1GiB")
    assert result.exit_code == 2 and "NVML cannot be read" in result.stderr and not os.path.exists("ran")
    exit_code, report = watched("", "--host-budget", "100GiB")
    assert exit_code == 0 and report["gpus"][0]["peak_bytes"] is None


def test_a_card_that_is_lost_midway_fails_the_check(driver):
    driver.stranger_mib = lambda: raiser(pynvml.NVML_ERROR_GPU_IS_LOST)() if os.path.exists("ready") else 900
    result = invoke(SEEN, "--budget", "1GiB")
    assert result.exit_code == 2 and "the peak on GPU 0 (Mock) is unknown" in result.stderr


def test_with_no_gpu_the_budget_bounds_the_host(no_gpu):
    result = invoke(f"x = hold(60); {SEEN}", "--budget", "50MiB", "--host-budget", "1GiB")
    assert result.exit_code == 1 and result.stdout == ""
    assert "so --budget bounds host memory" in result.stderr and "over --budget of 50 MiB" in result.stderr


def test_shared_pages_count_once_and_private_ones_add_up(no_gpu):
    code = f"""
shared = hold(60)
for rank in range(3):
    if os.fork() == 0:
        own = hold(20); open(f"rank{{rank}}", "w").close(); wait_for("seen"); os._exit(0)
for rank in range(3): wait_for(f"rank{{rank}}")
{SEEN}
for rank in range(3): os.wait()
"""
    exit_code, report = watched(code, "--host-budget", "150MiB")
    assert exit_code == 0 and report["host"]["peak_bytes"] > 120 * MIB


def test_a_process_that_is_being_spawned_does_not_double_its_parent(no_gpu):
    """Opening a pipe holds the new process in its parent's address space."""
    code = f"""
os.mkfifo("gate")
if os.fork() == 0:
    wait_for("spawning"); time.sleep(0.1); {SEEN}; open("gate", "w"); os._exit(0)
x = hold(60); open("spawning", "w")
os.posix_spawnp("true", ["true"], os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "gate", os.O_RDONLY, 0)])
os.wait(); os.wait()
"""
    assert 60 * MIB < watched(code)[1]["host"]["peak_bytes"] < 90 * MIB


def test_an_orphan_is_still_counted(no_gpu):
    code = f"""
if os.fork() == 0:
    parent = os.getpid()
    if os.fork() == 0:
        while os.getppid() == parent: time.sleep(0.01)
        x = hold(60); {SEEN}
    os._exit(0)
wait_for("seen")
"""
    assert watched(code)[1]["host"]["peak_bytes"] > 60 * MIB


def test_kill_ends_the_whole_tree_even_if_it_resists(no_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(_command, "_GRACE_SECONDS", 0.3)
    code = """
if os.fork() == 0:
    os.setsid(); signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pathlib.Path("pid").write_text(str(os.getpid())); x = hold(60)
time.sleep(60); open("outlived", "w")
"""
    exit_code, report = watched(code, "--host-budget", "50MiB", "--kill")
    assert (exit_code, report["killed"], report["returncode"]) == (1, True, -signal.SIGTERM)
    assert not (tmp_path / "outlived").exists()
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(("code", "expected"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_the_commands_own_failure_comes_first(no_gpu, code, expected):
    exit_code, report = watched(code, "--host-budget", "200")
    assert exit_code == expected and report["over_budget"] and "'200MiB'" in report["problems"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--budget", "lots", "--", "true"], "Cannot read --budget 'lots'"),
        (["--host-budget", "0", "--", "true"], "--host-budget must be positive"),
        (["--kill", "--", "true"], "Give --budget or --host-budget"),
        (["--", "./no-such-program"], "Cannot run './no-such-program'"),
        (["--", "python train.py"], "separate words"),
    ],
)
def test_mistakes_are_messages(no_gpu, arguments, message):
    result = CliRunner().invoke(app, ["watch", *arguments])
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())


def test_a_brief_grandchild_is_seen_stdout_is_json_and_torch_is_not_imported():
    """No sample is taken while it lives: the watch is stopped for that time."""
    code = """
watch = os.getppid(); os.kill(watch, signal.SIGSTOP)
if os.fork() == 0: hold(150); os._exit(0)
os.wait(); os.kill(watch, signal.SIGCONT); print("from the child")
"""
    command = [sys.executable, "-X", "importtime", *SNUGFIT[1:], "--json", "--", *PYTHON, PRELUDE + code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert 150 * MIB < json.loads(result.stdout)["host"]["peak_bytes"] < 180 * MIB
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert {"from the child", "psutil"} <= imported and "torch" not in imported


COUNTS_SIGNALS = """
got = []
for number in (signal.SIGINT, signal.SIGTERM): signal.signal(number, lambda number, frame: got.append(number))
open("ready", "w").close()
while signal.SIGTERM not in got: time.sleep(0.01)
sys.exit(10 + got.count(signal.SIGINT))
"""


@pytest.mark.parametrize("typed", [False, True], ids=["sent", "typed"])
def test_the_command_gets_each_signal_once(tmp_path, typed):
    ours, terminal = pty.openpty()
    # The first terminal that a session's leader opens becomes its own.
    prefix = ["sh", "-c", f'exec "$@" <>{os.ttyname(terminal)}', "sh"] * typed
    command = [*prefix, *SNUGFIT, "--", *PYTHON, PRELUDE + COUNTS_SIGNALS]
    # A shell's background job ignores SIGINT, and so would the watch.
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        while not (tmp_path / "ready").exists():
            assert process.poll() is None
            time.sleep(0.02)
        os.write(ours, b"\x03") if typed else process.send_signal(signal.SIGINT)
        time.sleep(0.3)
        process.terminate()
        assert "exited with 11" in process.communicate(timeout=60)[1] and process.returncode == 11
    os.close(ours), os.close(terminal)


@pytest.mark.gpu
def test_on_a_real_card():
    code = "import time, torch; x = torch.ones(2**31, dtype=torch.uint8, device='cuda'); time.sleep(1)"
    command = [*SNUGFIT, "--budget", "2GiB", "--json", "--", sys.executable, "-c", code]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    report = json.loads(result.stdout)
    assert (result.returncode, report["returncode"]) == (1, 0), result.stderr
    # The rest is the CUDA context.
    assert 2048 * MIB < max(each["peak_bytes"] for each in report["gpus"]) < 3500 * MIB


def test_a_system_with_no_proc_is_told_so(no_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    with pytest.raises(SnugfitError, match="needs /proc"):
        _command.watch_command(["touch", str(tmp_path / "ran")], None, lambda reading: False)
    assert not (tmp_path / "ran").exists()
