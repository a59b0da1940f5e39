"""Shards MLPs by rule, with no solver."""
