"""Find today's class for each name in an old pickle.

A pickle names a class by its module. This file puts an empty stand-in into ``sys.modules`` for each
module that has since moved, and the stand-in looks classes up by their names. It imports no torch.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

MOVED_MODULES = {
    "algebra": "basis contraction cost limits plan pooling",
    "data": "graphs prepared support",
    "distance": "edit",
    "kernels": "activation",
    "packed": "graphs layout tensor",
    "nn": "first_layers kronecker_conv kronecker_layer linear node_path readout universal_conv "
    "universal_layer weights",
    "nn.models": "kronecker_block link_readout pair_embedding tuples wide_path",
    "": "encodings pointwise products",
}

HOMES = {
    "Graphs": "_migrate.batches.Graphs",
    "Support": "_batch.support.Support",
    "PreparedStorage": "_migrate.batches.PreparedStorage",
    "Operator": "_algebra.basis.Operator",
    "OnCopy": "_kernels.pointwise.OnCopy",
    "GainLinear": "nn._weights.GainLinear",
    "Likeness": "nn.parts.link_head.Likeness",
    "Scorer": "nn.parts.link_head.Scorer",
    "LinkReadout": "nn.LinkHead",
    "PairEmbedding": "nn.PairEncoder",
    "TupleEmbedding": "nn.TupleEncoder",
    "_Features": "nn.WithPresence",
}
"""Of the classes that are private, or have another name today. All others are public."""

DISCARDED = (
    "Census Contraction HiddenPlan Layout LinearPlan Operand Pooling ProductPlan Route Stage Step"
)
"""Plans and tables that version 0.4 kept in its objects, and that are now built when needed."""


class Discarded:
    """Takes the place of an object that nothing reads any more."""

    def __new__(cls, *fields: Any) -> "Discarded":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def find(name: str) -> Any:
    """Return what an old module held under this name."""
    if name in DISCARDED.split():
        return Discarded
    if name.startswith("__"):  # Tools that scan sys.modules ask for __file__ and the like.
        raise AttributeError(name)
    package = import_module("pyg_univgnn")
    if name not in HOMES:
        return getattr(package if name in package.__all__ else package.nn, name)
    home, _, today = HOMES[name].rpartition(".")
    return getattr(import_module(f"pyg_univgnn.{home}"), today)


def install() -> None:
    """Register the stand-ins."""
    for folder, files in MOVED_MODULES.items():
        paths = [f"{folder}.{file}".lstrip(".") for file in files.split()]
        for path in paths if folder in ("", "nn", "nn.models") else [folder, *paths]:
            stand_in = ModuleType(f"pyg_univgnn.{path}")
            vars(stand_in)["__getattr__"] = find
            sys.modules[stand_in.__name__] = stand_in
