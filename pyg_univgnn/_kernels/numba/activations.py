"""The activations of a vector, inside a compiled loop. Numba's own ``exp`` takes only scalars."""

from math import log

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from pyg_univgnn._kernels.numba.lanes import (
    Lanes,
    at_least,
    at_most,
    fill,
    inner,
    low_bits_as_exponent,
    where_at_most,
)

_LN2 = log(2)
_EXP = tuple(Chebyshev.interpolate(np.exp, 5, [-_LN2 / 2, _LN2 / 2]).convert(kind=Polynomial).coef)
_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to an integer, and leaves that, biased as an exponent, in the lowest bits."""


@inner
def decay(z: Lanes) -> Lanes:
    """Return ``exp(-z)``, for z from -89, where it is infinite, to 87."""
    # It is a power of two, times a polynomial of what is left of the exponent.
    rounded = fill(_ROUNDER) - z * fill(1 / _LN2)
    rest = (fill(_ROUNDER) - rounded) * fill(_LN2) - z
    series = fill(_EXP[5]) * rest + fill(_EXP[4])
    series = (series * rest + fill(_EXP[3])) * rest + fill(_EXP[2])
    series = (series * rest + fill(_EXP[1])) * rest + fill(_EXP[0])
    return series * low_bits_as_exponent(rounded)


@inner
def sigmoid(z: Lanes) -> Lanes:
    # Above the upper bound the result rounds to 1. At the lower one, exp overflows and gives 0.
    return fill(1) / (decay(at_most(at_least(z, fill(-89)), fill(87))) + fill(1))


@inner
def tanh(z: Lanes) -> Lanes:
    # Near zero, going through the sigmoid would lose the relative precision, so a series is used.
    square = z * z
    series = (fill(62 / 2835) * square - fill(17 / 315)) * square + fill(2 / 15)
    series = (series * square - fill(1 / 3)) * square * z + z
    return where_at_most(square, fill(0.09), series, fill(2) * sigmoid(z + z) - fill(1))
