"""A copy that transposes, in tiles."""
