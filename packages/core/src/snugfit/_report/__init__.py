"""`snugfit.report`: what a fitted model did, in a few lines."""
