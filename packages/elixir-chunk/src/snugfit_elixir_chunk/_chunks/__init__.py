"""Chunks and their memory pool, for programs that manage them by hand."""
