"""What a fitted model notes as it runs, for `snugfit.report`. It is numbers and text, and holds no tensor."""
