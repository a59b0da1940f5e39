"""Makes `pip install -e .` at the root take effect on every package's source.

pip installs the root's dependencies as copies. This puts their source folders ahead of the copies.
"""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class EditableHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            return
        sources = self.metadata.config["tool"]["uv"]["sources"].values()
        folders = [str(Path(self.root, source["path"], "src")) for source in sources]
        self._scratch = tempfile.TemporaryDirectory()
        pth = Path(self._scratch.name, "snugfit_all_sources.pth")
        pth.write_text(f"import sys; sys.path[:0] = {folders!a}\n")
        build_data["force_include_editable"][str(pth)] = pth.name
