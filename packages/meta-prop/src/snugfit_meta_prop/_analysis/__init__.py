"""Gives a whole graph its facts: values, storages, costs and peaks."""
