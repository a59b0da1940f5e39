"""The hooks that this package answers."""
