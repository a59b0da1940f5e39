"""Sizes as symbols, so that one trace and one plan can serve many calls."""
