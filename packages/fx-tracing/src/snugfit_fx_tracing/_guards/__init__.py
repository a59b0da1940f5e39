"""The Python state that a call depends on: finding it, undoing a trace's changes, and checking it later."""
