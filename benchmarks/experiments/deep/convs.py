"""The convolution that the experiments and the benchmarks run as it is, and wrapped."""

from torch.nn import Linear, Module, ReLU, Sequential
from torch_geometric.nn import GINConv, GINEConv


def gin_conv(width: int, edge_dim: int | None) -> Module:
    mlp = Sequential(Linear(width, width), ReLU(), Linear(width, width))
    return GINEConv(mlp, edge_dim=edge_dim) if edge_dim else GINConv(mlp)
