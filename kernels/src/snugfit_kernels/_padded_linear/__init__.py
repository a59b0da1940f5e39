"""A linear layer whose rows start on 16 bytes, for a vocabulary of awkward size."""
