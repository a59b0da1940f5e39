"""Fit an unmodified PyTorch model into a memory budget."""

from snugfit._errors import BudgetError, SnugfitError
from snugfit._watch import watch

__all__ = ["BudgetError", "SnugfitError", "watch"]
