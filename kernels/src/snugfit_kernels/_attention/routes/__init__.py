"""The implementations of attention and of its gradients. `routing` picks one for each call."""
