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
