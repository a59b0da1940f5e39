"""Small models of transformers, timm and diffusers, with random weights. See `sweep.py`."""
