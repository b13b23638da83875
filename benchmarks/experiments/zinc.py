"""Predict the penalised logP of the molecules of ZINC-12k, beside a GINE baseline."""

from torch import Tensor
from torch.nn.functional import l1_loss, one_hot, smooth_l1_loss
from torch_geometric.data import Data
from torch_geometric.datasets import ZINC

from benchmarks.experiments.deep.options import training_options
from benchmarks.experiments.deep.training import Task, compare, mean_absolute_error

ATOM_TYPES, BOND_TYPES = 28, 3


def encode(molecule: Data) -> Data:
    atoms, bonds = (
        one_hot(molecule.x[:, 0], ATOM_TYPES),
        one_hot(molecule.edge_attr - 1, BOND_TYPES),
    )
    return Data(atoms.float(), molecule.edge_index, bonds.float(), molecule.y.view(1, 1))


def loss(predicted: Tensor, truth: Tensor) -> Tensor:
    """Large rings are rare and move the target far. With L1 alone, they are learnt late."""
    return smooth_l1_loss(predicted, truth) + 0.2 * l1_loss(predicted, truth)


def main() -> None:
    parser = training_options(__doc__, epochs=120)
    parser.add_argument("--root", default="data/ZINC", help="where it is, or is downloaded to")
    args = parser.parse_args()
    splits = (ZINC(args.root, subset=True, split=split) for split in ("train", "val", "test"))
    graphs = (list(map(encode, split)) for split in splits)
    compare(Task(*graphs, "graph", loss, mean_absolute_error), "ZINC-12k", ["test MAE"], args)


if __name__ == "__main__":
    main()
