"""Times as reports print them."""

import pytest

from snugfit.internal.text import format_seconds


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.0123, "12.3 ms"), (0.9999, "1 s"), (45.04, "45 s"), (1130.2, "1,130 s")]
)
def test_a_time_has_no_exponent(seconds, text):
    assert format_seconds(seconds) == text
