import pytest

from snugfit import SnugfitError
from snugfit._text.sizes import parse_size
from snugfit_cli._analysis.search import longest, on_grid
from snugfit_cli._terminal.shapes import Input, parse_input, parse_mesh, parse_sizes
from snugfit_cli._workloads.devices import as_typed, typeable


@pytest.mark.parametrize(
    "text",
    [
        *("1x3x224", "1X3X224", "1 x 3 x 224", "1,3,224", "1, 3, 224", "1×3×224", "1*3*224", "1 3 224"),
        *("(1, 3, 224)", "[1, 3, 224]", " (1,3,224,) ", "torch.Size([1, 3, 224])", "(1x3x224)"),
    ],
)
def test_a_shape_is_read_as_people_type_it(text):
    assert parse_input(text) == Input(None, (1, 3, 224), None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ids=1x512:int64", Input("ids", (1, 512), "int64")),
        ("ids = (1, 512) long", Input("ids", (1, 512), "int64")),
        ("bfloat16[2, 3]", Input(None, (2, 3), "bfloat16")),
        ("2x3:torch.BF16", Input(None, (2, 3), "bfloat16")),
        ("1xNxN", Input(None, (1, "N", "N"), None)),
        ("1, max_len", Input(None, (1, "max_len"), None)),
        ("t=():long", Input("t", (), "int64")),
        ("7", Input(None, (7,), None)),
    ],
)
def test_a_shape_may_have_a_name_a_dtype_and_named_sizes(text, expected):
    assert parse_input(text) == expected


@pytest.mark.parametrize("text", ["", "1x", "1xx3", "1x0", "1x-3", "1.5x3", "(1, 3", "1x3:quad", "a=b=1"])
def test_a_bad_shape_is_refused(text):
    with pytest.raises(SnugfitError, match="--input"):
        parse_input(text)


def test_sizes_and_meshes():
    assert parse_sizes(["tokens=4,096, batch=2", "n = 1_000"]) == {"tokens": 4096, "batch": 2, "n": 1000}
    assert [parse_mesh(each) for each in ("8", "2x4", "(2, 4)")] == [(8,), (2, 4), (2, 4)]


@pytest.mark.parametrize("size", [1, 1023, 1024, 10_239, 123_456_789, 2**30 - 1, 5_347_737_601, 10**12])
def test_a_printed_budget_is_never_more_than_the_room(size):
    assert 0.99 * size - 1 <= parse_size(as_typed(typeable(size))) <= size


@pytest.mark.parametrize(
    ("need", "most_probes"),
    [
        (lambda n: 3000 * n, 5),
        (lambda n: n**3 + 5000 * n**2, 6),
        (lambda n: 6 * 10**8 + 20_000 * n, 9),
        (lambda n: max(9 * 10**8, 1000 * n), 16),
        (lambda n: 4 * 10**8 * (n // 1000), 22),
    ],
)
def test_the_search_finds_the_edge_in_few_probes(need, most_probes):
    probes = []
    found = longest(lambda n: probes.append(n) or need(n), 10**9, 64, 1 << 30)
    following = next(n for n in range(found + 1, 2 * found) if on_grid(n) == n)
    assert need(found) <= 10**9 < need(following)
    assert len(set(probes)) == len(probes) <= most_probes


def test_the_search_stops_at_either_end():
    assert longest(lambda n: n, 10**9, 64, 1001) == 1001
    assert longest(lambda n: 5, 10, 64, 1 << 30) == 1 << 30
    assert longest(lambda n: 100 + n, 100, 64, 1 << 30) == 0
    assert longest(lambda n: 100 + n, 101, 64, 1 << 30) == 1
