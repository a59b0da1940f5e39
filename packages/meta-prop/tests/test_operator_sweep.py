"""The predicted peak of torch's operators, forward and backward, against the measured one."""

from collections import Counter

import pytest

from operator_sweep.predicting import Verdict
from operator_sweep.sweep import sweep


def check(comparisons, least):
    counts = Counter(each.verdict for each in comparisons)
    print({verdict.name: count for verdict, count in sorted(counts.items())})
    wrong = {each.record.operator: each for each in comparisons if each.verdict >= Verdict.TOO_HIGH}
    assert not wrong, "\n".join(map(str, wrong.values()))
    # A price could pass by saying that it is in doubt, so few may.
    assert counts[Verdict.EXACT] > 0.7 * len(comparisons) > 0.7 * least
    assert any(each.record.loss for each in comparisons)


def test_a_sample(tmp_path):
    check(sweep(tmp_path, "cpu", entries=10), 300)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_all_on_the_cpu(tmp_path, threads):
    check(sweep(tmp_path, "cpu", threads), 50_000)


@pytest.mark.slow
@pytest.mark.gpu
def test_all_on_cuda(tmp_path):
    check(sweep(tmp_path, "cuda"), 50_000)
