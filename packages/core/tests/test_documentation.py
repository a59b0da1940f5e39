"""The manual is true: its examples run, its links lead somewhere, and what it names and quotes exists."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for pattern in (
        "README.md",
        "docs/**/*.md",
        "kernels/README.md",
        "packages/*/README.md",
        "plugins/*/README.md",
    )
    for page in sorted(ROOT.glob(pattern))
}


def examples_of(page):
    """A fragment that cannot run alone is marked `py`."""
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for example in examples_of(page):
        exec(compile(example, page, "exec"), namespace)


def anchors_of(text):
    return {
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", text)
    }


def test_links_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        prose = re.sub(r"```.*?```|`[^`\n]*`", "code", text, flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (ROOT / page).parent / path if path else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors_of(target.read_text("utf-8"))):
                broken.append(f"{page}: {path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        page for page in PAGES if page.startswith("docs/") and f"({page})" not in PAGES["README.md"]
    ] == []


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text("utf-8")) for path in ROOT.glob("p*/*/src/**/*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(each for each in constants if isinstance(each, str))
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", PAGES["docs/troubleshooting.md"])
    assert quoted and [each for each in quoted if each not in texts] == []


def test_the_names_for_colossalais_users_exist():
    names = re.findall(r"`(snugfit\w*\.\w+)`", PAGES["docs/colossalai.md"])
    assert names and all(callable(pkgutil.resolve_name(name)) for name in names)
