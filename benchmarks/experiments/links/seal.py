"""SEAL (Zhang and Chen, 2018): a network on the subgraph around each link."""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import shortest_path
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GCNConv, SortAggregation

from pyg_univgnn.transforms import HideLinks

from .graphs import matrix_of

LABELS, WIDTH, LAYERS = 128, 32, 3


def subgraphs(data: Data, hops: int) -> list[Data]:
    matrix = matrix_of(data)
    links = zip(data.edge_label_index.T.tolist(), data.edge_label.tolist(), strict=True)
    return [_around(matrix, ends, hops).update({"edge_label": label}) for ends, label in links]


def _around(matrix: csr_array, ends: list[int], hops: int) -> Data:
    """The link's ends come first, and the link itself is left out."""
    nodes = ring = np.array(ends)
    for _ in range(hops):
        ring = np.setdiff1d(matrix[ring].indices, nodes)
        nodes = np.concatenate([nodes, ring])
    edges = np.stack(matrix[nodes][:, nodes].nonzero())
    edges = edges[:, edges.max(0, initial=0) > 1]
    first, second = (_distances(edges, len(nodes), end) for end in (0, 1))
    # One number for each unordered pair of distances, and 0 where an end is out of reach.
    with np.errstate(invalid="ignore"):
        half, odd = np.divmod(first + second, 2)
        labels = np.nan_to_num(1 + np.minimum(first, second) + half * (half + odd - 1), posinf=0)
    labels[:2] = 1
    ids, edge_index, z = (torch.from_numpy(each).long() for each in (nodes, edges, labels))
    return Data(edge_index=edge_index, ids=ids, z=z.clamp(max=LABELS - 1), num_nodes=len(nodes))


def _distances(edges: np.ndarray, count: int, end: int) -> np.ndarray:
    """From one end, by paths that avoid the other."""
    kept = edges[:, (edges != 1 - end).all(0)].astype(np.int32)
    matrix = csr_array((np.ones(kept.shape[1]), tuple(kept)), shape=(count, count))
    return shortest_path(matrix, "D", unweighted=True, indices=end)


class SEAL(nn.Module):
    """With its DGCNN. Subgraphs are cut once, so the non-edges that it trains on are fixed."""

    def __init__(self, data: Data, args: argparse.Namespace) -> None:
        super().__init__()
        self.hops, self.x = args.seal_hops, data.x
        links = HideLinks(negatives=1)(data)
        links.edge_index = data.edge_index  # Each subgraph hides only its own link.
        self.training_set = subgraphs(links, self.hops)
        sizes = [each.num_nodes for each in self.training_set]
        rows, states = max(int(np.quantile(sizes, 0.6)), 10), LAYERS * WIDTH + 1
        self.embedding = nn.Embedding(LABELS, WIDTH)
        widths = [WIDTH + data.num_features, *[WIDTH] * LAYERS, 1]
        self.convs = nn.ModuleList(map(GCNConv, widths, widths[1:]))
        self.pool = SortAggregation(rows)
        self.head = nn.Sequential(
            *(nn.Conv1d(1, 16, states, states), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(16, 32, 5), nn.ReLU(), nn.Flatten()),
            MLP([32 * (rows // 2 - 4), 128, 1], dropout=0.5, norm=None),
        )

    def batches(self, data: Data) -> Iterator[Batch]:
        loader = DataLoader(self.training_set, batch_size=32, shuffle=True)
        return (each.to(data.edge_index.device) for each in loader)

    def forward(self, batch: Batch) -> Tensor:
        x, states = self.embedding(batch.z), []
        x = x if self.x is None else torch.cat([x, self.x[batch.ids]], dim=1)
        for conv in self.convs:
            states.append(x := conv(x, batch.edge_index).tanh())
        return self.head(self.pool(torch.cat(states, dim=1), batch.batch).unsqueeze(1)).squeeze(1)

    def score(self, data: Data) -> Tensor:
        loader = DataLoader(subgraphs(data, self.hops), batch_size=128)
        return torch.cat([self(each.to(data.edge_index.device)) for each in loader])
