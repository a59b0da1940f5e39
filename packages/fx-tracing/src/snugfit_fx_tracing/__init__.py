"""Capture a PyTorch model as a torch.fx graph, with no real activations."""
