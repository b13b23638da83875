"""How the compiled loop sees the forms of an order-3 tensor: as six planes of n x n entries."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyg_univgnn._algebra.pooling import Pooling, Route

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

ROW, COLUMN, DIAGONAL, ENTRY = range(4)
"""How a form makes up a plane: in the first three ways at rank 1, and entry by entry at rank 2."""


class Forms(NamedTuple):
    """The forms that add up to the planes, as ``[rows, forms, channels]`` for each rank.

    Channels are a multiple of ``WIDTH``. A rank that is absent has no rows.
    """

    nodes: Any
    pairs: Any
    columns: Any
    """For each plane and each way to make it up, a form, or -1."""
    first_rows: Any
    """Where each graph starts in ``nodes`` and in ``pairs``."""
    mean: bool
    """Whether ``pairs`` holds means along the third axis, not sums."""


def padded(width: int) -> int:
    """To a whole number of vectors."""
    return width + -width % WIDTH


@cache
def plane_columns(route: Route, ranks: tuple[int, ...]) -> NDArray[np.int64]:
    """The ``columns`` of the route's forms of these ranks."""
    columns = np.full((len(PLANES), 4), -1, np.int64)
    for column, step in enumerate(route.steps(1) if 1 in ranks else ()):
        way = {1: ROW, 0: COLUMN, None: DIAGONAL}[step.summed_axis]
        columns[PLANES.index(step.parent), way] = column
    for column, form in enumerate(route.forms(2) if 2 in ranks else ()):
        columns[PLANES.index(form), ENTRY] = column
    return columns
