"""Makes real writes fail part of the way through, as on a full disk."""

from contextlib import contextmanager

import pytest


@contextmanager
def files_of_at_most(nbytes):
    """Python ignores SIGXFSZ, so a write past the limit raises "File too large"."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
