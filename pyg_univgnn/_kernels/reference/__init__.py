"""Every kernel in torch's own operations: for any order, activation, dtype and device."""

from pyg_univgnn._kernels.reference import (
    bridges,
    hidden,
    local_product,
    product,
    scores,
    support,
    triangles,
    tuning,
)

__all__ = [
    "bridges",
    "hidden",
    "local_product",
    "product",
    "scores",
    "support",
    "triangles",
    "tuning",
]
