"""Lets snugfit fit a LightningModule."""

__all__: list[str] = []
