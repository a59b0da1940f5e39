"""The wrappers that users call. Each call is guarded, traced and planned if need be, and then run."""
