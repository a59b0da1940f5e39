"""Markers, options and fixtures that every package's tests share. `pyproject.toml` loads this with `-p`."""

import gc
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

pytest_plugins = ["pytester"]
NET_IS_AN_ERROR = "error:snugfit failed"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--gpu", action="store_true", help="also run the tests marked gpu; they fail with no GPU"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--browser", action="store_true", help="also run the tests marked browser; they fail with no Chromium"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a CUDA device; runs only with --gpu")
    config.addinivalue_line(
        "markers",
        "slow: a longer or larger case, which would take the tests past their time; runs only with --slow",
    )
    config.addinivalue_line("markers", "browser: needs Chromium or Chrome; runs only with --browser")
    config.addinivalue_line("markers", "pretrained: downloads a model from Hugging Face by name")
    if hasattr(config, "workerinput"):
        # xdist already runs a worker a core. The variable reaches the processes that tests start.
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch

        torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def no_safety_net():
    """A crash must fail its test, even one that ignores warnings. The variable is for other processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("snugfit._run.net.CAUGHT", ())
        patch.setenv(
            "PYTHONWARNINGS", ",".join([*filter(None, [os.environ.get("PYTHONWARNINGS")]), NET_IS_AN_ERROR])
        )
        yield


@pytest.fixture(autouse=True, scope="session")
def no_warning_of_slow_plans():
    """Most tests ask for tight budgets on purpose, and the warning's advice takes a search."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("snugfit._plan.advice.CLIFF", float("inf"))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_stored_plans(tmp_path_factory: pytest.TempPathFactory):
    """Each test searches for itself, and one that turns the cache on does not find the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SNUGFIT_DISABLE_CACHE", "1")
        yield


def pytest_collectstart() -> None:
    """pytest makes a module of the folder `kernels`, which transformers takes for a package."""
    sys.modules.pop("kernels", None)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    pytest_collectstart()
    for marker in (each for each in ("gpu", "slow", "browser") if not config.getoption(f"--{each}")):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_collection_finish() -> None:
    """The imported libraries are millions of objects, and looking through them takes seconds each time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def few_objects_to_look_through(pytestconfig: pytest.Config) -> None:
    """Caches and late imports add as many again. On a card, all that is left over must be able to go."""
    if not pytestconfig.getoption("--gpu"):
        gc.collect()
        gc.freeze()


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item: pytest.Item) -> None:
    """Workers share the card, and one test's cache can hold half of it."""
    if item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.fail("--gpu was given, but torch finds no CUDA device", pytrace=False)
    if item.get_closest_marker("browser") and _find_browser() is None:
        pytest.fail("--browser was given, but no Chromium or Chrome is on PATH or in $CHROME", pytrace=False)


def _find_browser() -> str | None:
    names = (
        [os.environ["CHROME"]]
        if "CHROME" in os.environ
        else ["chromium", "chromium-browser", "google-chrome"]
    )
    return next(filter(None, map(shutil.which, names)), None)


@pytest.fixture
def chromium() -> str | None:
    """The browser's path, for a test marked browser."""
    return _find_browser()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    """Runs a test on "cpu" and, with --gpu, on "cuda"."""
    if request.param == "cuda":
        _free_what_is_left()
    return request.param


def _free_what_is_left() -> None:
    """It would lower the allocator's count when it goes. A queued update keeps an offloaded model alive."""
    for pool in [each for each in gc.get_objects() if type(each) is ThreadPoolExecutor]:
        with suppress(RuntimeError):  # It has been shut down.
            pool.submit(int).result()
    gc.collect()


@pytest.fixture
def cheap_transfers(monkeypatch):
    """Plans then send even small tensors to the host, wherever that saves any time."""
    monkeypatch.setattr("snugfit_autochunk._search.program._LEAST_MOVED_BYTES", 0)
    monkeypatch.setattr("snugfit_autochunk._search.program._TRANSFER_LAUNCHES", 0)
    monkeypatch.setattr("snugfit._memory.timeline.launched_seconds", lambda facts: 0)
    for kind in ("Hardware", "_Cuda"):
        monkeypatch.setattr(f"snugfit._hardware.devices.{kind}.link_bytes_per_second", 1e15)
    for module in ("_recompute.orders", "_plan.building"):
        monkeypatch.setattr(f"snugfit_autochunk.{module}.WORTH_MOVING", 1.0)


@pytest.fixture
def in_parts(monkeypatch):
    """It has an entry for each call that ran in parts."""
    from snugfit_fx_tracing._capture import RecordedCall

    calls, original = [], RecordedCall.run_in_parts
    monkeypatch.setattr(RecordedCall, "run_in_parts", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.fixture
def host_of_its_own():
    """Other tests' plans share no host memory with this one's, and no simulated stream."""
    from snugfit_autochunk._run import transfers

    transfers._HOSTS.clear()
    yield
    transfers._HOSTS.clear()


@pytest.fixture
def plugin():
    """Registers an object as a third party's plugin until the test ends."""
    from snugfit._registry import manager

    registered = []
    yield lambda instance: registered.append(manager().register(instance))
    for name in registered:
        manager().unregister(name=name)


@pytest.fixture
def asked(plugin):
    """What the capture and fit hooks were asked, as a third party's plugin sees it."""
    from snugfit.plugin import hookimpl

    class Spy:
        def __init__(self):
            self.captures, self.fits = 0, []

        @hookimpl
        def snugfit_capture(self):
            self.captures += 1

        @hookimpl
        def snugfit_fit_graph(self, budget_bytes, similar):
            self.fits.append((budget_bytes, similar))

    plugin(spy := Spy())
    return spy
