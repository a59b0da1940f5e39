"""The snugfit command."""
