"""Holds the price of each of torch's operators to its measured peak. See docs/architecture.md."""
