"""Decides, before training, what lives where."""
