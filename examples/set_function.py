"""Learn the mean distance between the points of a set, which is a tensor of order 1."""

import random

import torch
from regression import compare, parse_arguments
from torch_geometric.data import Data

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import UniversalLayer


def random_set() -> Data:
    """Between 4 and 16 points, in a cloud of random place and extent."""
    n = random.randint(4, 16)
    points = torch.randn(2) + 2 * torch.rand(2) * torch.randn(n, 2)
    return Data(
        x=points,
        y=torch.cdist(points, points).mean().view(1, 1),
        trivial=torch.tensor([[1, n, *points.mean(0)]]),
    )


def to_tensor(data: Data) -> GraphTensor:
    return GraphTensor.from_set(data.x, data.batch)


def main() -> None:
    args = parse_arguments(__doc__, epochs=15)
    print("The baseline is linear in the number of points and in their centre.")
    networks = {
        "order 1": UniversalLayer(2, 32, 1, in_order=1, order=1, act="cos"),
        "orders 1 and 2": UniversalLayer(2, (16, 16), 1, in_order=1, order=(1, 2), act="cos"),
    }
    compare(random_set, to_tensor, networks, args)


if __name__ == "__main__":
    main()
