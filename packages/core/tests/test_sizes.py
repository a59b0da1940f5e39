import doctest
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import BudgetError, SnugfitError
from snugfit._text import sizes as _sizes
from snugfit._text.sizes import forgotten_unit_hint, format_size, parse_size


@pytest.mark.parametrize(
    ("value", "size_bytes"),
    [
        ("3GiB", 3 * 2**30),
        ("3 gb", 3 * 10**9),
        ("3G", 3 * 10**9),
        ("3Gi", 3 * 2**30),
        ("1.5 GB", 1_500_000_000),
        ("1,5 GB", 1_500_000_000),
        ("0,500 GB", 500_000_000),
        ("1,500.0 MB", 1_500_000_000),
        ("1,500,000", 1_500_000),
        ("3_000MiB", 3000 * 2**20),
        (" .5\N{NO-BREAK SPACE}KiB\n", 512),
        ("4.35 MB", 4_350_000),
        ("2e9", 2 * 10**9),
        ("12 bytes", 12),
        (4096, 4096),
        (2**60 + 1, 2**60 + 1),
        (0.8 * 1001, 800),
    ],
)
def test_sizes_are_read_as_people_type_them(value, size_bytes):
    assert parse_size(value) == size_bytes
    assert type(parse_size(value)) is int


@pytest.mark.parametrize(
    ("value", "kind", "cause"),
    [
        (-1, ValueError, "positive"),
        ("-3GiB", ValueError, "positive"),
        (0, ValueError, "positive"),
        ("0 MB", ValueError, "positive"),
        (0.5, ValueError, "less than one byte"),
        (float("nan"), ValueError, "finite"),
        (float("inf"), ValueError, "finite"),
        ("", ValueError, "Cannot read"),
        ("lots", ValueError, "Cannot read"),
        ("50%", ValueError, "Cannot read"),
        ("1.2.3 GB", ValueError, "Cannot read"),
        ("1,2,3 GB", ValueError, "Cannot read"),
        ("3 gigs", ValueError, "unknown unit 'gigs'"),
        ("1,500 MB", ValueError, "ambiguous: the comma.*'1500 MB' or '1.500 MB'"),
        (True, TypeError, "bool"),
        (None, TypeError, "NoneType"),
        ([3], TypeError, "list"),
    ],
)
def test_a_bad_size_names_the_argument_and_the_cause(value, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        parse_size(value, what="host_budget")
    assert isinstance(caught.value, SnugfitError)
    assert "host_budget" in str(caught.value)


@given(st.integers(1, 2**55))
def test_a_printed_size_reads_back_no_smaller_and_within_a_percent(size_bytes):
    assert size_bytes <= parse_size(format_size(size_bytes)) <= size_bytes * 1.01


@pytest.mark.parametrize(("value", "guess"), [(3, "'3GiB'"), (1.5, "'1.5GiB'"), ("3000", "'3000MiB'")])
def test_a_small_bare_number_looks_like_a_forgotten_unit(value, guess):
    assert guess in forgotten_unit_hint(value)


@pytest.mark.parametrize("value", ["3 B", "3MiB", 2**30, "min", None, True])
def test_other_values_get_no_hint(value):
    assert forgotten_unit_hint(value) == ""


def test_a_budget_error_crosses_processes_with_its_minimum():
    copy = pickle.loads(pickle.dumps(BudgetError("too small", minimum_bytes=12)))
    assert (type(copy), str(copy), copy.minimum_bytes) == (BudgetError, "too small", 12)


def test_docstring_examples():
    failed, attempted = doctest.testmod(_sizes)
    assert attempted and not failed
