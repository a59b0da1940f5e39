"""Turns the selected loops into a graph, and the graph into Python."""
