"""The back end of GPU kernels. They have run in Triton's interpreter, and never on a device.

Only the ``*_kernel`` modules need Triton, and they are imported on first use.
"""

import os
from importlib import import_module

from torch.torch_version import TorchVersion

from pyg_univgnn._kernels.triton import hidden, local_product, product, triangles  # noqa: F401

OLDEST = TorchVersion("3.6")


def check_installed() -> None:
    needs = f"the backend 'triton' needs Triton {OLDEST} or later"
    try:
        found = import_module("triton").__version__
    except (ImportError, AttributeError) as error:  # Any folder of that name can be imported.
        raise ImportError(f"{needs}; pip install 'pyg_univgnn[triton]'") from error
    if found < OLDEST:
        raise ImportError(f"{needs}, and found {found}; upgrade torch, which pins Triton")


def runs_on(device: str) -> bool:
    return device == "cuda" or (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1")
