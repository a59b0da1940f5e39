"""Fails a test that passes its memory budget. Torch is imported only when a test has one."""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import pytest

import snugfit

_NAME = "memory_budget"
_SIGNATURE = f"{_NAME}(budget, *, process_budget=None, device=None)"
_WATCH = pytest.StashKey[Any]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{_SIGNATURE}: fail if the test's body allocates more than budget, such as '2GiB'"
    )


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """After the fixtures, which may skip the test or choose its device. A bad marker is an error of setup."""
    if (marker := item.get_closest_marker(_NAME)) is not None:
        if not marker.args and not marker.kwargs.keys() & {"budget", "process_budget"}:
            pytest.fail(f'The {_NAME} marker needs a size, as in {_NAME}("2GiB").', pytrace=False)
        item.stash[_WATCH] = _watch(*marker.args, **marker.kwargs)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if _WATCH not in item.stash:
        return (yield)
    with _enforced(item.stash[_WATCH], item, whole_test=True):
        return (yield)


@pytest.fixture
def memory_budget(request: pytest.FixtureRequest) -> Callable[..., AbstractContextManager[Any]]:
    """`with memory_budget("2GiB") as usage:` fails the test if the block allocates more.

    It takes the arguments of `snugfit.watch`, and gives the same figures.
    """
    return lambda *args, **kwargs: _enforced(_watch(*args, **kwargs), request.node, whole_test=False)


def _watch(*args: Any, **kwargs: Any) -> Any:
    try:
        inspect.signature(snugfit.watch).bind(*args, **kwargs)
        return snugfit.watch(*args, **kwargs)
    except snugfit.SnugfitError as error:
        problem = str(error)
    except TypeError as error:
        problem = f"{error}. It takes {_SIGNATURE}."
    pytest.fail(f"Bad {_NAME}: {problem}", pytrace=False)


@contextmanager
def _enforced(watch: Any, item: pytest.Item, *, whole_test: bool) -> Iterator[Any]:
    """What the block itself raises passes through, even a `BudgetError` of a fitted model."""
    __tracebackhide__ = True
    problem, completed = None, False
    try:
        with watch:
            yield watch
            completed = True
    except snugfit.SnugfitError as error:
        if not completed:
            raise
        problem = f"{error}\n{watch!r}"
    # Properties travel from an xdist worker to the controller, and into --junitxml.
    with suppress(snugfit.SnugfitError):  # The meter failed, and `problem` says why.
        item.user_properties.append(("memory_peak_bytes", watch.peak_bytes))
    if problem is not None:
        # A traceback shows which block it was; for a whole test it would show only pytest's own frames.
        pytest.fail(problem, pytrace=not whole_test)
