"""The installed plugins. It does not import torch."""

from snugfit._exports import lazy_exports
from snugfit._registry import OFF_VARIABLE, Installed, ask, inventory, manager
