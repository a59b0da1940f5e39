"""Lazy initialisation: record how tensors are made, and make each one later, alone."""
