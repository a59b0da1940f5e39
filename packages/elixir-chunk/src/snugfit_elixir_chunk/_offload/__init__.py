"""Takes a model and its optimizer over, and holds each call within the device's budget."""
