"""Lays the site out like the repository, so that one relative link works both here and on a git host.

The README becomes the home page. Each package's README gets a page, as does each source file that is linked.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1].resolve()
PAGES = ("README.md", "docs/**/*.*", "kernels/README.md", "packages/*/README.md", "plugins/*/README.md")
SOURCE_LINK = re.compile(r"\]\(((?!https?:)[^)#\s]*(?:\.py|\.toml|\.txt|LICENSE))\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    themes = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path for pattern in PAGES for path in ROOT.glob(pattern))
    pages = [File(_name(path), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    sources = {
        (path.parent / link).resolve()
        for path in paths
        if path.suffix == ".md"
        for link in SOURCE_LINK.findall(path.read_text("utf-8"))
    }
    # A file that is missing gets no page, so MkDocs reports the link.
    return Files([*themes, *pages, *(_listing(path, config) for path in sorted(sources) if path.is_file())])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return SOURCE_LINK.sub(r"](\1.md)", markdown)


def _name(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()


def _listing(path: Path, config: MkDocsConfig) -> File:
    unsearched = "---\nsearch:\n  exclude: true\n---\n"
    content = f"{unsearched}# `{_name(path)}`\n\n````{path.suffix[1:]}\n{path.read_text('utf-8')}````\n"
    file = File(f"{_name(path)}.md", None, config.site_dir, config.use_directory_urls)
    file.content_string, file.inclusion = content, InclusionLevel.NOT_IN_NAV
    return file
