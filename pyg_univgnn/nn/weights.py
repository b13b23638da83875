"""Translate stored weights to the diagram basis, which is the one that runs."""

import torch
from torch import Tensor

from pyg_univgnn.algebra.options import check_choice
from pyg_univgnn.algebra.partitions import moebius


def check_basis(aggr: str, basis: str) -> None:
    check_choice("aggr", aggr, ("mean", "sum"))
    check_choice("basis", basis, ("diagram", "orbit"))
    if basis == "orbit" and aggr != "sum":
        raise ValueError(
            f"basis='orbit' is defined for sums, but aggr is {aggr!r}; pass aggr='sum'"
        )


class ToDiagram(torch.nn.Module):
    """The fixed change of basis for weights with one row for each partition of ``positions``."""

    terms: Tensor | None

    def __init__(self, positions: int, basis: str) -> None:
        super().__init__()
        terms = torch.tensor(moebius(positions)).t() if basis == "orbit" else None
        self.register_buffer("terms", terms, persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        if self.terms is None:
            return weight
        orbit, diagram, coefficient = self.terms
        terms = weight.flatten(1).index_select(0, orbit) * coefficient.unsqueeze(1)
        return torch.zeros_like(weight.flatten(1)).index_add_(0, diagram, terms).view_as(weight)
