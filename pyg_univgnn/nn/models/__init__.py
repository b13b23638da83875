"""Whole models, called like PyG's ``GIN``."""
