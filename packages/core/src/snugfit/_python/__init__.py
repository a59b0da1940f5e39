"""Python's objects and process-wide state: how to read them, change them for a moment, and put them back."""
