"""The back end of torch's own operations: for any order, activation, dtype and device.

It is the twin against which the other back ends are tested, and its docstrings define the kernels.
"""

from pyg_univgnn._kernels.reference import (  # noqa: F401 (`choose` finds them by name)
    bridges,
    hidden,
    local_product,
    product,
    scores,
    support,
    triangles,
    tuning,
)
