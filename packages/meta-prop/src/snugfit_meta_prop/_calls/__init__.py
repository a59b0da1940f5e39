"""Looks up one call: its axes, its price and its derivative."""

import snugfit_meta_prop._ops  # noqa: F401  # This fills the tables.
