"""Chooses what a training step saves for its backward pass, and what it rematerialises."""
