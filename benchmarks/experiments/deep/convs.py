"""The one line in which a model with KroneckerConv differs from its baseline."""

from torch.nn import Linear, Module, ReLU, Sequential
from torch_geometric.nn import GINConv, GINEConv

from pyg_univgnn.nn import KroneckerConv


def make_conv(width: int, edge_dim: int | None, hops: int | None) -> Module:
    if hops:
        return KroneckerConv(width, width, hops=hops, edge_dim=edge_dim)
    mlp = Sequential(Linear(width, width), ReLU(), Linear(width, width))
    return GINEConv(mlp, edge_dim=edge_dim) if edge_dim else GINConv(mlp)
