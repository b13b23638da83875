"""Pickles of version 0.4 and before name this package, whose modules have moved."""

import sys
from importlib import import_module

for name in ("batch_scope", "graphs", "layout", "tensor"):
    home = "pyg_univgnn.tensor" if name == "tensor" else f"pyg_univgnn.data.{name}"
    sys.modules[f"{__name__}.{name}"] = globals()[name] = import_module(home)
