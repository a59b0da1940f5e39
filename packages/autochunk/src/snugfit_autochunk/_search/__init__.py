"""Finds the loops that a graph allows, and selects the fastest set that fits."""
