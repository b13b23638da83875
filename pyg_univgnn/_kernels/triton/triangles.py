"""The sums over triangles of local pairs: those of ``reference``, with Triton's local product."""

from functools import partial

from pyg_univgnn._kernels.reference import triangles
from pyg_univgnn._kernels.triton import local_product

run = partial(triangles.run, kernel=local_product)
gradient = partial(triangles.gradient, kernel=local_product)
