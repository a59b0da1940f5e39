"""Sizes, tables, progress and JSON, as people read and write them."""
