"""Holds the model state, and moves it while the model runs."""
