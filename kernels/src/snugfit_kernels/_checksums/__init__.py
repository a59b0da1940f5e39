"""One checksum each for many tensors, in one launch."""
