"""The ways in which each operator can run on a mesh, and what each costs."""
