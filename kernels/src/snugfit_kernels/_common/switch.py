"""Whether the Triton kernels run, or their twins. Calls and workspace estimates both ask here.

An installed Triton may still be unable to work: it builds its launchers with a C compiler, which runtime
images lack. So an empty kernel is launched before the first answer, and a plan is made for what will run.
"""

import functools
import importlib.util
import os
import warnings
from contextvars import ContextVar
from types import TracebackType

import torch

OFF_VARIABLE = "SNUGFIT_DISABLE_KERNELS"

has_failed = False
"""Whether a kernel has failed although the probe ran. Plans from before then count on the kernels."""
assumed_capability: ContextVar[tuple[int, int] | None] = ContextVar("assumed_capability", default=None)
"""That of a card which need not be here, while plans are made for it."""


def capabilities() -> tuple[tuple[int, int], ...]:
    """Those of the cards that plans are for."""
    assumed = assumed_capability.get()
    return (assumed,) if assumed else _capabilities_here()


@functools.cache
def _capabilities_here() -> tuple[tuple[int, int], ...]:
    return tuple(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))


def uses_triton(device_type: str) -> bool:
    if device_type != "cuda" or has_failed or os.environ.get(OFF_VARIABLE, "") not in ("", "0"):
        return False
    assumed = assumed_capability.get()
    return assumed >= (8, 0) if assumed else _is_usable()


class UnlessItFails:
    """Surrounds a launch. If that fails, the code after the block runs the twin, as all later calls will.

    Triton raises before a kernel starts, so the failed one has written nothing.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        global has_failed
        if not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError):
            return False
        if not has_failed:
            _warn(error, " The call in progress was planned for the kernels, and may exceed its budget.")
            has_failed = True
        return True


@functools.cache
def _is_usable() -> bool:
    """Triton must be installed, and every card NVIDIA's Ampere or later. With no card, plan for one."""
    cards = range(torch.cuda.device_count())
    if importlib.util.find_spec("triton") is None or torch.version.hip is not None:
        return False
    if any(torch.cuda.get_device_capability(card) < (8, 0) for card in cards):
        return False
    try:
        if cards:
            _probe()
    except Exception as error:
        _warn(error)
        return False
    return True


def _probe() -> None:
    """It makes no tensor, so neither a meter nor a dispatch mode sees it."""
    from snugfit_kernels._common.triton_probe import probe_kernel

    # A launch on an idle card would leave a context there, which takes hundreds of MiB.
    cards = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    with torch.cuda.device(next(filter(torch.cuda.memory_reserved, cards), cards[0])):
        probe_kernel[(1,)](0)


def _warn(error: Exception, consequence: str = "") -> None:
    # A compilation error quotes the kernel's source, and ends with the reason.
    cause = str(error).strip().rpartition("\n")[2]
    warnings.warn(
        f"snugfit's Triton kernels cannot be built or launched here ({type(error).__name__}: {cause}). "
        f"Slower versions in plain PyTorch run instead.{consequence} Triton needs a C compiler and "
        f"Python's headers. Set {OFF_VARIABLE}=1 to choose those with no warning.",
        stacklevel=3,
    )
