"""The installed plugins. It does not import torch."""

from snugfit._registry import OFF_VARIABLE, Installed, ask, inventory, manager

__all__ = ["OFF_VARIABLE", "Installed", "ask", "inventory", "manager"]
