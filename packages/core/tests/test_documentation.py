import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    "page",
    [
        "docs/fit.md",
        "docs/training.md",
        "docs/offload.md",
        "docs/sharding.md",
        "packages/autoparallel/README.md",
        "packages/elixir-chunk/README.md",
        "packages/fx-tracing/README.md",
    ],
)
def test_the_example_runs(page):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    exec(compile(example, page, "exec"), {"__name__": "example"})
