"""Train with an installed copy of the package, and with nothing but its own dependencies."""

import pkgutil
import sys
from importlib import import_module
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_undirected

import pyg_univgnn
from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import UniversalConv
from pyg_univgnn.testing import assert_equivariant


def rings(length: int) -> Data:
    """Twelve nodes, which all look alike to message passing, labelled by lying on a triangle."""
    nodes = torch.arange(12).view(-1, length)
    edge_index = to_undirected(torch.stack([nodes.flatten(), nodes.roll(1, 1).flatten()]))
    return Data(torch.ones(12, 1), edge_index, y=torch.full((12,), int(length == 3)))


def main() -> None:
    folder = Path(pyg_univgnn.__file__).parent
    assert folder.is_relative_to(sys.prefix), folder
    assert (folder / "py.typed").exists()
    for module in pkgutil.walk_packages([str(folder)], "pyg_univgnn."):
        if not module.name.endswith("_kernel"):  # Those need Triton.
            import_module(module.name)

    torch.manual_seed(0)
    graphs, conv = [rings(length) for length in (3, 4, 3, 6)], UniversalConv(1, 2, order=3)
    (data,) = DataLoader(graphs, batch_sampler=BudgetBatchSampler(graphs, 1000))
    optimizer, losses = torch.optim.Adam(conv.parameters(), 0.01), []
    for _ in range(60):
        optimizer.zero_grad()
        loss = cross_entropy(conv(data.x, data.edge_index, batch=data.batch), data.y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"pyg_univgnn {pyg_univgnn.__version__}: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < 0.1  # A guess scores 0.69.
    assert_equivariant(conv, data)


if __name__ == "__main__":
    main()
