import pytest

from triton_interpreter import interpreting

from .generating import prefer_kernels, prepare_interpreter


@pytest.fixture(scope="session")
def interpreter(pytestconfig):
    with interpreting() as pool:
        pool.submit(exec, f"import sys; sys.path.append({str(pytestconfig.rootpath)!r})").result()
        pool.submit(prepare_interpreter).result()
        yield pool


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def with_kernels(request, monkeypatch):
    """Calls `function(*args, device)` where plans get a generated kernel for all that can be one."""
    if request.param == "cuda":
        prefer_kernels(monkeypatch.setattr)
        return lambda function, *args: function(*args, "cuda")
    pool = request.getfixturevalue("interpreter")
    return lambda function, *args: pool.submit(function, *args, "cpu").result()
