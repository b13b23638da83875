"""Checks that a module of your own treats graphs as graphs."""

from pyg_univgnn.testing.checks import assert_batch_independent, assert_equivariant

__all__ = ["assert_batch_independent", "assert_equivariant"]
