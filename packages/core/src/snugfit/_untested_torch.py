"""On a version of torch that snugfit was not tested with, says which private names are missing.

Each of our modules is checked as it is imported, which is at its first use. So a name that only
`compile=True` needs troubles nobody else. On a tested version, imports are left alone.
"""

import functools
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from snugfit._errors import SnugfitError
from snugfit._text.warning import warn

TESTED = ("2.11", "2.12", "2.13", "2.14")

_told: set[str] = set()


def check_imports() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("snugfit") or path is None or name == "snugfit._torch_names":
            return None
        if ".".join(_version().split(".")[:2]) in TESTED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            spec.loader = _CheckingLoader(name, spec.loader.path)
        return spec


class _CheckingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from snugfit._torch_names import name_in

        try:
            super().exec_module(module)
        except (AttributeError, ImportError) as error:
            if missing := self._missing() or name_in(error):
                raise SnugfitError(self._message(missing, "cannot be imported")) from error
            raise
        if missing := [name for name in self._missing() if name not in _told]:
            _told.update(missing)
            warn(self._message(missing, "will fail where it is needed"))

    def _missing(self) -> list[str]:
        from snugfit._torch_names import missing_names

        return missing_names(self.get_source(self.name) or "") if "torch" in sys.modules else []

    def _message(self, missing: list[str], consequence: str) -> str:
        return (
            f"torch {_version()} has no {' and no '.join(missing)}, so {self.name} {consequence}. "
            f"This snugfit supports torch {TESTED[0]} to {TESTED[-1]}. Install one, or a newer snugfit."
        )


def _version() -> str:
    """Importing torch to ask would take seconds, and some commands never need it."""
    return str(getattr(sys.modules.get("torch"), "__version__", None) or _installed_version())


@functools.cache
def _installed_version() -> str:
    return next((each.version for each in metadata.distributions(name="torch")), "")
