"""Answers in seconds for deep models, from traces of one layer of each kind and with no plan."""
