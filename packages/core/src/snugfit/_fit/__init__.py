"""`snugfit.fit`: decides, for each call, whether to run the model as it is or a fitted graph."""
