"""Kernels are compiled in threads, and each must end up with its own launcher."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from snugfit_kernels.internal import Launch, Launcher

MODULE = """
#include <Python.h>
static PyObject* launch(PyObject* self, PyObject* none) { return PyLong_FromLong(%d); }
static PyMethodDef methods[] = {{"launch", launch, METH_NOARGS, ""}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "__triton_launcher", NULL, -1, methods};
PyMODINIT_FUNC PyInit___triton_launcher(void) { return PyModule_Create(&module); }
"""


def test_loading_a_known_launcher_does_not_replace_another(monkeypatch, tmp_path):
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    Launcher(mock.MagicMock, [Launch(1, (), 4, 1)]).prepare([])

    def load(number):
        return build.compile_module_from_src(MODULE % number, "__triton_launcher")

    with ThreadPoolExecutor(4) as pool:
        modules = [load(1), load(2), *pool.map(load, [1, 2] * 20)]
    assert [each.launch() for each in modules] == [1, 2] * 21
