"""From integer categories, such as the kinds of atoms and bonds, to features."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.utils.smiles import e_map, x_map

from pyg_univgnn._algebra.options import check_count
from pyg_univgnn._batch.categories import one_hot_columns


class Categories(Module):
    """Turns columns of integer categories into one-hot vectors, side by side. It has no weights.

    Give it to :class:`KroneckerGNN` in the place of ``in_channels`` or ``edge_dim``, or call it on
    the features for any other module.

    Args:
        sizes: For each column, how many categories it has. Their ids start at 0.

    Shapes:
        - **input:** whole numbers ``[..., rows, len(sizes)]``, or ``[rows]`` for one column
        - **output:** ``[..., rows, out_channels]``, which is ``sum(sizes)``

    >>> Categories([3, 2])(torch.tensor([[2, 0]]))
    tensor([[0., 0., 1., 1., 0.]])
    """

    like: Tensor

    def __init__(self, sizes: int | Iterable[int]) -> None:
        super().__init__()
        is_one = not isinstance(sizes, Iterable) or getattr(sizes, "shape", None) == ()
        listed: Any = [sizes] if is_one else sizes
        self.sizes = tuple(check_count("each of sizes", size, 1) for size in listed)
        self.out_channels = check_count("the sum of sizes", sum(self.sizes), 1)
        # This follows the module's dtype, which the output takes.
        self.register_buffer("like", torch.empty(0), persistent=False)

    @classmethod
    def of_atoms(cls) -> "Categories":
        """Return those of ``x`` in PyG's ``from_smiles``, and so in ``MoleculeNet``."""
        return cls(map(len, x_map.values()))

    @classmethod
    def of_bonds(cls) -> "Categories":
        """Return those of its ``edge_attr``."""
        return cls(map(len, e_map.values()))

    def forward(self, ids: Tensor) -> Tensor:
        return one_hot_columns(ids, self.sizes, self.like.dtype)

    def extra_repr(self) -> str:
        return str(list(self.sizes))
