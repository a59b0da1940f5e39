"""The cache folder stays within its bounds, and processes share it."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from snugfit import _store as store


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SNUGFIT_DISABLE_CACHE")
    return tmp_path / "plans"


def key(number):
    return f"{number:064x}"


@pytest.mark.parametrize(("bound", "value"), [("MOST_BYTES", 3500), ("_MOST_FILES", 3)])
def test_what_was_used_longest_ago_goes_first(bound, value, folder, monkeypatch):
    monkeypatch.setattr(store, bound, value)
    for number in range(3):
        store.write(key(number), {"text": "x" * 1000})
        os.utime(folder / f"{key(number)}.json", (number + 1, number + 1))
    left, own = folder / f"{key(9)}.{'0' * 32}.draft", folder / "notes.json"
    for path in (left, own):
        path.write_text("x" * 1000)
        os.utime(path, (0, 0))
    assert store.read(key(0))
    store.write(key(3), {"text": "x" * 1000})
    assert {path.stem for path in folder.iterdir()} == {key(0), key(2), key(3), "notes"}


def test_a_reader_beside_writers_gets_a_whole_entry(folder):
    values = [{"numbers": [number] * 20_000} for number in range(4)]
    store.write(key(0), values[0])

    def work(value):
        return [store.write(key(0), value) or store.read(key(0)) for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        assert all(each in values for found in pool.map(work, values) for each in found)
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("given", [None, "", "~/elsewhere"])
def test_the_folder_is_in_the_users_home(given, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("SNUGFIT_CACHE_DIR")
    if given is not None:
        monkeypatch.setenv("SNUGFIT_CACHE_DIR", given)
    assert store.folder().is_relative_to(tmp_path)
    assert store.folder().parts[-2:] == ("elsewhere" if given else "snugfit", "plans")
