"""Several frozen models that take turns on one device, within one budget."""
