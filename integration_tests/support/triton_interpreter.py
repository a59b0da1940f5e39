"""Runs Triton kernels on CPU tensors. Triton reads its switch on import, so that takes another process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest

# Triton 3.6's interpreter reads a loop bound with int() of a 1-D array, which NumPy refuses from 2.4 on.
MEND_INTERPRETER = """
import triton
from triton.runtime import interpreter

def mended(tensor, scope, original=interpreter._patch_lang_tensor):
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

if triton.__version__.startswith("3.6."):
    interpreter._patch_lang_tensor = mended
"""
FAILED = "snugfit's Triton kernels cannot"


@contextmanager
def interpreting():
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            # NumPy warns about NaN and infinity. A kernel that fails must not pass for its twin.
            patch.setenv("PYTHONWARNINGS", f"ignore::RuntimeWarning,error:{FAILED}")
            pool.submit(exec, MEND_INTERPRETER, {}).result()
        yield pool
