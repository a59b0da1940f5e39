"""Turns the chosen strategies into each rank's program."""
