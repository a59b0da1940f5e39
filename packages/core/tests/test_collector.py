"""The garbage of a long plan is collected before the call goes on."""

import gc

import pytest

from snugfit._python.collector import without_collections


@pytest.mark.parametrize(("count", "is_collected"), [(200_000, True), (100, False)])
def test_only_much_garbage_gets_a_full_collection(count, is_collected):
    gc.collect()
    before = gc.get_stats()[-1]["collections"]
    with without_collections():
        for cycle in [[] for _ in range(count)]:
            cycle.append(cycle)
        assert not gc.isenabled()
    assert gc.isenabled() and (gc.get_stats()[-1]["collections"] > before) == is_collected


def test_a_raised_threshold_is_respected():
    thresholds, before = gc.get_threshold(), gc.get_stats()[-1]["collections"]
    gc.set_threshold(2_000_000)
    try:
        with without_collections():
            kept = [[] for _ in range(200_000)]
        assert kept and gc.get_stats()[-1]["collections"] == before
    finally:
        gc.set_threshold(*thresholds)
