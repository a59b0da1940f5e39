"""What the user types, and what is printed back. Nothing here imports torch."""
