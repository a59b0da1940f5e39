"""Shapes, liveness, peak memory, FLOPs and axis rules of a torch.fx graph."""
