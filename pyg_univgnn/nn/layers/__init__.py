"""Layers that take a ``GraphTensor`` and return one."""
