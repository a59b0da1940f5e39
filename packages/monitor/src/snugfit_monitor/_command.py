"""Runs a command, and samples the memory of all that it starts until it ends."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil  # type: ignore[import-untyped, unused-ignore]

from snugfit import SnugfitError
from snugfit.plugin import CommandReading
from snugfit_monitor._cards import Cards
from snugfit_monitor._tree import Tree, adopting_orphans

_INTERVAL_SECONDS = 0.02
# Reading proportional memory walks a process's page tables, so large trees are sampled less often.
_REST_PER_SAMPLE = 9
_GRACE_SECONDS = 3.0


def watch_command(
    command: Sequence[str], stdout: int | None, should_stop: Callable[[CommandReading], bool]
) -> CommandReading:
    if os.name != "posix":
        raise SnugfitError("Watching a command needs Linux or macOS. On Windows, run it under WSL.")
    try:
        tree, cards = Tree(), Cards()
    except psutil.NoSuchProcess:
        raise SnugfitError(
            "Watching a command needs /proc, which this system hides. It was not run."
        ) from None

    def reading(returncode: int | None = None, *notes: str) -> CommandReading:
        return CommandReading(
            host_bytes=tree.peak_bytes,
            card_bytes=cards.peaks,
            whole_cards=cards.whole,
            returncode=returncode,
            notes=(*cards.notes, *tree.notes, *notes),
        )

    should_stop(reading())
    with adopting_orphans(), _caught_signals() as signals:
        child = _start(command, stdout)
        next_sample = 0.0
        while not tree.collect(child.pid):
            while signals:
                os.kill(child.pid, signals.pop(0))
            if time.monotonic() >= next_sample:
                start = time.thread_time()
                cards.sample(tree.sample())
                next_sample = time.monotonic() + _REST_PER_SAMPLE * (time.thread_time() - start)
                if should_stop(reading()):
                    _end(tree)
            time.sleep(_INTERVAL_SECONDS)
        child.returncode = tree.returncodes[child.pid]
        left = tree.sample()
        cards.sample(left)
        if left and should_stop(reading()):
            _end(tree)
            left = tree.sample()
    outlived = (
        f"Processes that outlive the command are watched no further: {', '.join(map(str, sorted(left)))}."
    )
    return reading(child.returncode, *[outlived] * bool(left))


def _start(command: Sequence[str], stdout: int | None) -> subprocess.Popen[bytes]:
    try:
        # The descriptors that a shell gave us, as for <(...), are meant for the command.
        return subprocess.Popen(command, stdout=stdout, close_fds=False)
    except OSError as error:
        is_one_string = len(command) == 1 and " " in command[0]
        advice = (
            "Give the program and its arguments as separate words, or use `sh -c '...'`."
            if is_one_string
            else "Give a program on PATH or an executable file, as in `-- python train.py`."
        )
        raise SnugfitError(f"Cannot run {command[0]!r}: {error.strerror}. {advice}") from None


def _end(tree: Tree) -> None:
    """Asks first, so that a trainer can close its files. One of another user's cannot be ended at all."""
    deadline = time.monotonic() + _GRACE_SECONDS
    asked: set[psutil.Process] = set()
    while (running := tree.running()) and time.monotonic() < deadline + _GRACE_SECONDS:
        is_late = time.monotonic() > deadline
        for process in running if is_late else running - asked:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL if is_late else signal.SIGTERM)
        asked |= running
        time.sleep(_INTERVAL_SECONDS)


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Gathers the signals that are meant for the command. One that is ignored, as by nohup, stays so."""
    caught: list[int] = []
    typed = (signal.SIGINT, signal.SIGQUIT)

    def catch(number: int, frame: object) -> None:
        # A terminal sends Ctrl-C to the command too, and many take a second one as "do not clean up".
        if number not in typed or not _is_in_foreground():
            caught.append(number)

    numbers = (*typed, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    may_catch = threading.current_thread() is threading.main_thread()
    before = {
        number: signal.signal(number, catch)
        for number in numbers
        if may_catch and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
