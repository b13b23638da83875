"""Pickles of version 0.4 and before name this package, whose modules have moved."""

import sys

from pyg_univgnn import pointwise as activation

sys.modules[f"{__name__}.activation"] = activation
