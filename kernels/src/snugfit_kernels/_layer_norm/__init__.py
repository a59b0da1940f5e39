"""Layer norm for narrow rows."""
