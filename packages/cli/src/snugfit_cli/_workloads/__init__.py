"""The model, inputs and device that a command is about."""
