"""Example models for snugfit."""
