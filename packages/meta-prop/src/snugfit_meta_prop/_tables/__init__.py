"""The tables, keyed by operator, that `_ops` files its entries in, and helpers for writing those."""
