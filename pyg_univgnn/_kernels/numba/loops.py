"""What the compiled loops and the code that launches them share."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

WIDTH = 16
"""The channels that a loop handles at once, as one vector: a cache line of float32."""

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


def padded(width: int) -> int:
    """Return the width, rounded up to a whole number of vectors."""
    return width + -width % WIDTH


def whole_vectors(values: Tensor) -> Tensor:
    """Return the values contiguous, with their last axis padded to a whole number of vectors."""
    missing = -values.size(-1) % (4 * WIDTH // values.itemsize)
    return (pad(values.detach(), (0, missing)) if missing else values.detach()).contiguous()
