"""A build backend must lie inside its project, so this one only imports the repository's."""

import sys

sys.path.append("../../.packaging")  # A backend runs in its project's folder.

from snugfit_backend import *  # noqa: F403
