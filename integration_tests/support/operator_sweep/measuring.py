"""Runs cases, and writes down what the allocator did. A record holds no prediction and no tensor."""

import faulthandler
import gc
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from operator_sweep.cases import loss_of, operator_named
from snugfit._operators.values import OpCall, TensorMetadata, instances, substitute
from snugfit_monitor._torch_private import start_recording, stop_recording
from snugfit_monitor._workspace import take_workspaces

_MOST_SECONDS = 120
"""For one operator's cases. Past that, scaling has made a sample absurd, and the process ends."""
_MOST_KERNELS = 200
"""Under a dispatch mode some formulas, such as `cumprod`'s, run a few for each element."""


@dataclass(frozen=True)
class Record:
    operator: str
    args: tuple
    kwargs: dict
    loss: str | None
    wanted: tuple[bool, ...]
    """In a training step: which tensors require a gradient."""
    device: str
    threads: int
    peak_bytes: int
    at_peak: tuple[int, ...]
    """On the CPU: the sizes of the allocations that are alive at the peak, oldest first."""
    deterministic: bool = False


class _Enough(Exception):
    pass


class _Kernels(TorchDispatchMode):
    """Collects the kernels that a composite operator or a backward pass is made of."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if len(self.calls) > _MOST_KERNELS:
            raise _Enough
        tensors = list(instances((args, kwargs), torch.Tensor))
        is_plain = all(t.layout is torch.strided and not t.is_conj() and not t.is_neg() for t in tensors)
        if is_plain and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, *substitute((args, kwargs or {}), torch.Tensor, torch.Tensor.detach)))
        return func(*args, **kwargs or {})


def _peak_on_cpu(function):
    start_recording()
    try:
        function()
    finally:
        events = stop_recording()
    live, at_peak = {}, ()
    for address, size, _ in events:
        live.pop(address, None)
        if size > 0:
            live[address] = size
            at_peak = max(at_peak, tuple(live.values()), key=sum)
    return sum(at_peak), at_peak


def _peak_on_cuda(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before, ()


def _record(op, args, kwargs, device, function=None, loss=None):
    described = substitute((args, kwargs), torch.Tensor, TensorMetadata.of)
    wanted = tuple(each.requires_grad for each in instances((args, kwargs), torch.Tensor))
    peak_of = _peak_on_cuda if device == "cuda" else _peak_on_cpu
    peak, at_peak = peak_of(function or (lambda: op(*args, **kwargs)))
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    return Record(str(op), *described, loss, wanted, device, threads, peak, at_peak, deterministic)


def _records_of(case, device, seen):
    op, (args, kwargs) = operator_named(case.operator), case.arguments(device)
    leaves = [t for t in instances((args, kwargs), torch.Tensor) if t.is_floating_point() or t.is_complex()]

    def step():
        try:
            loss_of(op, args, kwargs, case.loss == "weighted").backward()
        finally:
            for leaf in leaves:
                leaf.grad = None

    def run():
        return step() if case.loss else op(*args, **kwargs)

    if case.loss:
        names = [each.name for each in op._schema.arguments]
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            if not _is_constant(case.operator, name):
                for leaf in instances(value, torch.Tensor):
                    leaf.requires_grad_(leaf.is_floating_point() or leaf.is_complex())
    else:
        seen.add(OpCall(op, *substitute((args, kwargs), torch.Tensor, TensorMetadata.of)))
    with suppress(_Enough), _Kernels() as kernels:
        run()
    yield _record(op, args, kwargs, device, run, case.loss)
    for kernel, own_args, own_kwargs in kernels.calls:
        call = OpCall(kernel, *substitute((own_args, own_kwargs), torch.Tensor, TensorMetadata.of))
        if call not in seen:
            seen.add(call)
            with suppress(RuntimeError):
                yield _record(kernel, own_args, own_kwargs, device)


def _is_constant(operator, name):
    """Autograd has no formula for these arguments."""
    is_weighting = "loss" in operator or "entropy" in operator
    return name.startswith("running") or name == "random_samples" or (is_weighting and "weight" in name)


def work(path, device, threads, names):
    """Appends each operator's records to the file at `path`, as soon as it has them."""
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    cases, seen = pickle.loads((path.parent.parent / "cases.pickle").read_bytes()), (set(), set())
    if device == "cuda":
        take_workspaces(torch.device("cuda", 0))
    gc.freeze()
    gc.disable()  # A collection would free memory inside a measurement.
    for name in names:
        records = []
        gc.collect()
        faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
        for case in cases[name] if operator_named(name) else ():
            # Most operators reject some of the dtypes and layouts.
            with suppress(RuntimeError, TypeError, ValueError, IndexError):
                torch._C._set_deterministic_algorithms(case.deterministic)  # The public one imports Inductor.
                records += _records_of(case, device, seen[case.deterministic])
        if device == "cuda":
            torch.cuda.synchronize()  # After a kernel's assertion it raises, and the process is replaced.
        with path.open("ab") as file:
            pickle.dump((name, records), file)


def batches(path):
    with path.open("rb") as file, suppress(EOFError):
        while True:
            yield pickle.load(file)


def measure(folder, names, device, threads, processes):
    """Fills `folder`. Returns the operators whose kernels brought their process down."""
    folder.mkdir(parents=True, exist_ok=True)
    # Expandable segments split every block, so that a request counts as what it is.
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

    def run(at):
        path, own, crashed = folder / f"{at}.pickle", names[at::processes], []
        path.write_bytes(b"")
        while waiting := own[len(list(batches(path))) + len(crashed) :]:
            command = [sys.executable, "-m", __name__, str(path), device, str(threads), *waiting]
            if subprocess.run(command, env=environment, cwd=Path(__file__).parents[1]).returncode:
                crashed += own[len(list(batches(path))) + len(crashed) :][:1]
                if len(crashed) > 8:
                    raise RuntimeError(f"The measuring process keeps failing, at {crashed}.")
        return crashed

    with ThreadPoolExecutor(processes) as pool:
        return [name for crashed in pool.map(run, range(processes)) for name in crashed]


if __name__ == "__main__":
    # Under this name, so that pickle finds `Record` again.
    from operator_sweep import measuring

    measuring.work(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:])
