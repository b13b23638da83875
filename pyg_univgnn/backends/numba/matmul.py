"""Products of many rows with a matrix that has a very short side, on which BLAS is slow."""

from torch import Tensor
from torch.nn.functional import pad

from pyg_univgnn.algebra.rowwise import Program, Step
from pyg_univgnn.backends.numba import rowwise
from pyg_univgnn.backends.numba.planes import WIDTH


def accepts(height: int, width: int) -> bool:
    short, long = sorted((height, width))
    return 0 < short <= WIDTH and not long % WIDTH and long * WIDTH <= rowwise.MAX_WEIGHTS


def run(rows: Tensor, matrix: Tensor) -> Tensor:
    padded = pad(matrix, (0, -matrix.size(1) % WIDTH))
    return _one_step("matmul", rows, "weight", padded)[:, : matrix.size(1)]


def sum_outer(narrow: Tensor, wide: Tensor) -> Tensor:
    """``narrow.T @ wide``."""
    return _one_step("outer_sum", narrow, "rows", wide)


def _one_step(operation: str, rows: Tensor, kind: str, other: Tensor) -> Tensor:
    given = Step("rows", rows.size(1)), Step(kind, other.size(1), number=1)
    program = Program((*given, Step(operation, other.size(1), (0, 1))), (2,))
    return rowwise.run(program, None, [rows, other])[0]
