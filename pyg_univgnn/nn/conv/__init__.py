"""Convolutions, called like those of PyG."""
