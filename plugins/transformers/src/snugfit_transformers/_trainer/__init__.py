"""Fits a `Trainer` of transformers, or of TRL."""
