"""Makes a recorded call's result and side effects again, from real tensors."""
