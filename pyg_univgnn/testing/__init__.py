"""Checks that a module of your own treats graphs as graphs, and of what a model can tell apart."""

from pyg_univgnn.testing.checks import assert_batch_independent, assert_equivariant
from pyg_univgnn.testing.separation import cheapest_model, count_confused, separable

__all__ = [
    "assert_batch_independent",
    "assert_equivariant",
    "cheapest_model",
    "count_confused",
    "separable",
]
