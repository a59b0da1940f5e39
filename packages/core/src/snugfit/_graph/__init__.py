"""The one form of a graph that all stages share: its nodes' fields, its facts, and ways to edit it."""
