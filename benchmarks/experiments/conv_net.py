"""A small PyG model, with any kind of layer."""

import torch
from torch.nn import BatchNorm1d, Linear, ModuleList, ReLU, Sequential
from torch_geometric.nn import GINConv, global_add_pool

from pyg_univgnn.nn import UniversalConv


class ConvNet(torch.nn.Module):
    """Three blocks of conv, BatchNorm and ReLU.

    An ``order`` selects UniversalConv, and None GINConv, the baseline.
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        out_channels: int,
        order: int | None,
        level: str,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.level = level
        self.convs, self.norms = ModuleList(), ModuleList()
        for channels in (in_channels, width, width):
            if order is None:
                conv = GINConv(Sequential(Linear(channels, width), ReLU(), Linear(width, width)))
            else:
                conv = UniversalConv(channels, width, order=order)
            self.convs.append(conv)
            self.norms.append(BatchNorm1d(width, eps))
        self.head = Linear(width, out_channels)

    def forward(
        self, x: torch.Tensor, edge_index: torch.Tensor, batch: torch.Tensor
    ) -> torch.Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            if isinstance(conv, UniversalConv):
                x = conv(x, edge_index, batch=batch)
            else:
                x = conv(x, edge_index)
            x = norm(x).relu()
        return self.head(global_add_pool(x, batch) if self.level == "graph" else x)
