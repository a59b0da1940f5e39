"""Rewrite a torch.fx graph as loops that fit a memory budget."""
