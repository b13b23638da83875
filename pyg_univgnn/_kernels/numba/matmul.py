"""Products of many rows with a matrix that has a very short side, as row-wise programs.

BLAS is slow on such shapes.
"""

from torch import Tensor

from pyg_univgnn._algebra.rowwise import Program, Step
from pyg_univgnn._kernels.numba import rowwise
from pyg_univgnn._kernels.numba.loops import WIDTH


def accepts(height: int, width: int) -> bool:
    short, long = sorted((height, width))
    return 0 < short <= WIDTH <= long <= rowwise.MAX_WEIGHTS // WIDTH


def run(rows: Tensor, matrix: Tensor) -> Tensor:
    height, width = matrix.shape
    weight = Step("weight", width, number=1, height=height)
    steps = Step("rows", height), weight, Step("matmul", width, (0, 1))
    return rowwise.run(Program(steps, (2,)), None, len(rows), [rows.float(), matrix.float()])[0]


def sum_outer(narrow: Tensor, wide: Tensor) -> Tensor:
    """Return ``narrow.T @ wide``."""
    height, width = narrow.size(1), wide.size(1)
    total = Step("outer_sum", width, (0, 1), height=height)
    steps = Step("rows", height), Step("rows", width, number=1), total
    return rowwise.run(Program(steps, (2,)), None, len(wide), [narrow.float(), wide.float()])[0]
