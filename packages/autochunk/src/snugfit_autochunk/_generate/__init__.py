"""Makes one Triton kernel of a run of operators.

A `recipe` lists the operators. For one layout of their inputs, `lowering` turns it into the `values` that
each result is made of, `tiling` decides what one program covers, and `source` writes the kernel. An
`invocation` runs it, and `formulas` gives those of other sizes without that work.
"""
