"""The operators that planned backward passes are made of, where torch has none that loops can divide."""
