"""How the compiled loop sees the forms of an order-3 tensor: as six planes of n x n entries."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyg_univgnn.algebra.pooling import Pooling, Route

WIDTH = 16
"""Channels that the loop handles at once: one cache line of float32."""

BLOCK = 12
"""Values of i that share one pass over the JK plane. Their rows should fit the second cache."""

PLANES = (
    Pooling((0, 1, 2), (0, 1)),
    Pooling((0, 1, 2), (0, 2)),
    Pooling((0, 0, 1), (0, 1)),
    Pooling((0, 1, 0), (0, 1)),
    Pooling((0, 1, 1), (0, 1)),
    Pooling((0, 1, 2), (1, 2)),
)
IJ, IK, IIK, IJI, IJJ, JK = range(6)
"""All but the last have one row for each i."""

ENTRY, ROW, COLUMN, DIAGONAL = range(4)
"""How a form makes up a plane: entry by entry at rank 2, and in the other three ways at rank 1."""


class Forms(NamedTuple):
    """The forms of rank 1 or 2 that make up the planes."""

    values: Any
    """``[rows, forms, channels]``, with channels a multiple of ``WIDTH``."""
    columns: Any
    """For each plane and each way to make it up, a form, or -1."""
    first_rows: Any
    """Where each graph starts."""


@cache
def plane_columns(route: Route, rank: int) -> NDArray[np.int64]:
    """The ``columns`` of the route's forms of ``rank``."""
    columns = np.full((len(PLANES), 4), -1, np.int64)
    for column, step in enumerate(route.steps(rank)):
        if rank == 2:
            columns[PLANES.index(step.child), ENTRY] = column
        else:
            way = {1: ROW, 0: COLUMN, None: DIAGONAL}[step.summed_axis]
            columns[PLANES.index(step.parent), way] = column
    return columns
