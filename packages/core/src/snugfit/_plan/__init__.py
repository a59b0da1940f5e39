"""Traces a call, and decides how it runs within a budget."""
