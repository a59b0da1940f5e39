"""From a graph and a budget to a fitted graph: rewrite, search, check, emit."""
