"""Scores that need no training."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from .graphs import matrix_of


def shared_neighbours(data: Data, power: float) -> Tensor:
    """Each weighs its degree to this power: 0 counts them, and -1 is resource allocation."""
    matrix, (first, second) = matrix_of(data), data.edge_label_index.cpu().numpy()
    weights = matrix.sum(1).clip(min=1) ** power
    return torch.from_numpy((matrix[first] * matrix[second]) @ weights).float()
