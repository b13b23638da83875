"""What the compiled loops and the code that launches them share."""

import numpy as np
import torch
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


def as_array(values: Tensor) -> Floats:
    """Return :func:`whole_vectors` in float32. The usual case takes the fewest calls of torch."""
    if values.dtype != torch.float32 or values.size(-1) % WIDTH or not values.is_contiguous():
        values = whole_vectors(values.float())
    return values.numpy(force=True)


def narrowed(out: Tensor, width: int) -> Tensor:
    """Return a matrix without the channels that :func:`whole_vectors` has added."""
    return out if out.size(1) == width else out[:, :width]
