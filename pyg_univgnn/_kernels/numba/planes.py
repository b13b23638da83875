"""How the loop over a hidden tensor of order 3 sees its forms: as six *planes* of n x n entries.

The planes are the six forms of rank 2. A form of rank 1 is part of one plane: it is that plane's
diagonal, or is constant along its rows or its columns.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from pyg_univgnn._algebra.pooling import Pooling, Route
from pyg_univgnn._kernels.numba.loops import Floats, Integers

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
"""The places in ``PLANES``. All planes but the last have one row for each i."""

ROW, COLUMN, DIAGONAL, ENTRY = range(4)
"""How a form makes up a plane: in the first three ways at rank 1, and entry by entry at rank 2."""


class Forms(NamedTuple):
    """The forms that add up to the planes, or that the planes are pooled to."""

    nodes: Floats
    """``[nodes, forms, channels]``, with no forms if rank 1 is absent."""
    pairs: Floats
    """``[pairs, forms, channels]``, with no forms if rank 2 is absent."""
    columns: Integers
    """``[planes, ways]``: the form that makes up a plane in that way, or -1."""
    mean: bool
    """Whether ``pairs`` holds means along the third axis, and not sums."""


@cache
def plane_columns(route: Route, has_nodes: bool, has_pairs: bool) -> Integers:
    """Return the ``columns`` of the route's forms."""
    columns = np.full((len(PLANES), 4), -1, np.int64)
    for column, step in enumerate(route.steps(1) if has_nodes else ()):
        way = {1: ROW, 0: COLUMN, None: DIAGONAL}[step.summed_axis]
        columns[PLANES.index(step.parent), way] = column
    for column, form in enumerate(route.forms(2) if has_pairs else ()):
        columns[PLANES.index(form), ENTRY] = column
    return columns
