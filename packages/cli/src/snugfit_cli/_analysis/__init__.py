"""Predicts and measures what a workload needs."""
