"""GPU kernels in float32. Only the ``*_kernel`` modules import Triton, on first use."""

import os

from pyg_univgnn.backends.triton import hidden, local_product, product, triangles

__all__ = ["hidden", "local_product", "product", "runs_on", "triangles"]


def runs_on(device: str, itemsize: int) -> bool:
    """Narrower numbers are widened before they reach a kernel."""
    interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return itemsize <= 4 and (device == "cuda" or interpreted)
