"""Two sets of six points that no message passing on distances can tell apart.

Each set is the ends of three axes through one centre. The axes meet at 70 degrees in one set, and
at 110 in the other: an octahedron stretched, and one squashed. In both, every point has two others
at 70 degrees, two at 110 and one opposite, so all twelve get the same messages in every layer. But
only the stretched one has a triangle with three short sides, and a product of pairs sees it.
"""

import argparse
from math import cos, radians

import torch
from torch import Tensor
from torch_geometric.nn import SchNet

from pyg_univgnn import pair_distances
from pyg_univgnn.nn import KroneckerGNN


def octahedron(degrees: float) -> Tensor:
    cosines = torch.full((3, 3), cos(radians(degrees)), dtype=torch.float64).fill_diagonal_(1)
    axes = torch.linalg.cholesky(cosines)
    return torch.cat([axes, -axes])


def all_pairs(pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    index = (batch[:, None] == batch).fill_diagonal_(False).nonzero().T
    return index, (pos[index[0]] - pos[index[1]]).norm(dim=1)


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    schnet = SchNet(interaction_graph=all_pairs).double()
    kronecker = KroneckerGNN(0, 16, 2, level="graph", pair_dim=1).double()
    models = {
        "SchNet": lambda pos: schnet(torch.ones(6, dtype=torch.long), pos),
        "KroneckerGNN": lambda pos: kronecker(None, pair_attr=pair_distances(pos, None)),
    }
    stretched, squashed = octahedron(70), octahedron(110)
    turned = stretched @ torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    print(f"{'untrained':<14}{'other set':>11}{'turned copy':>13}")
    for name, model in models.items():
        first = model(stretched)
        gaps = [(model(pos) - first).norm() / first.norm() for pos in (squashed, turned)]
        print(f"{name:<14}{gaps[0]:11.0e}{gaps[1]:13.0e}")


if __name__ == "__main__":
    main()
