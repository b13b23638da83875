"""Every kernel in torch's own operations: for any order, activation, dtype and device."""

from pyg_univgnn.backends.reference import hidden, product, scores

__all__ = ["hidden", "product", "scores"]
