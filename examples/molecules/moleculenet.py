"""Predict properties of MoleculeNet from SMILES, on scaffolds that training has not seen."""

import argparse
from collections import defaultdict
from statistics import fmean

import torch
from rdkit.Chem import CanonSmiles
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from torch import Tensor
from torch.nn import BatchNorm1d, Linear, Module, ModuleList
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss
from torch_geometric.data import Data
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINEConv, global_add_pool, global_mean_pool
from torch_geometric.utils.smiles import from_smiles

from pyg_univgnn.nn import Categories, KroneckerGNN

ATOMS, BONDS = Categories.of_atoms(), Categories.of_bonds()
SPLITS = "validation", "test"


def kronecker(width: int, layers: int, targets: int) -> Module:
    return KroneckerGNN(ATOMS, width, layers, targets, edge_dim=BONDS, hops=3, level="graph")


class GINE(Module):
    """The baseline."""

    def __init__(self, width: int, layers: int, targets: int) -> None:
        super().__init__()
        self.embedding = Linear(ATOMS.out_channels, width)
        mlps = (MLP([width] * 3, norm=None) for _ in range(layers))
        self.convs = ModuleList(GINEConv(mlp, edge_dim=BONDS.out_channels) for mlp in mlps)
        self.norms = ModuleList(BatchNorm1d(width) for _ in range(layers))
        self.head = MLP([2 * width, width, targets], norm=None)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        x, edge_attr = self.embedding(ATOMS(x)), BONDS(edge_attr)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, edge_index, edge_attr)).relu()
        return self.head(torch.cat([global_add_pool(x, batch) / 16, global_mean_pool(x, batch)], 1))


def predict(model: Module, data: Data) -> Tensor:
    return model(data.x, data.edge_index, edge_attr=data.edge_attr, batch=data.batch)


def encode(smiles: str, y: Tensor) -> Data:
    """PyG marks chirality by the order of the atoms, so each molecule needs one spelling."""
    return from_smiles(CanonSmiles(smiles)).update({"y": y})


def split_by_scaffold(molecules: MoleculeNet) -> list[list[Data]]:
    """As in DeepChem: the commonest scaffolds train (80%), and of equals the last in the file."""
    groups, (train, val, test) = defaultdict(list), ([], [], [])
    for data in molecules:
        groups[MurckoScaffoldSmiles(data.smiles)].append(encode(data.smiles, data.y))
    for group in reversed(sorted(groups.values(), key=len)):
        in_train, in_val = (len(each) + len(group) for each in (train, train + val))
        size = len(molecules)
        (train if in_train <= 0.8 * size else val if in_val <= 0.9 * size else test).extend(group)
    return [train, val, test]


def fit(model: Module, train: list[Data], is_binary: bool, args: argparse.Namespace) -> Module:
    """A missing label is NaN."""
    loader = DataLoader(train, min(args.batch_size, len(train)), shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=args.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(loader))
    loss = binary_cross_entropy_with_logits if is_binary else mse_loss
    for data in (data for _ in range(args.epochs) for data in loader):
        if data.y.isnan().all():
            continue
        out = predict(model, data.to(args.device))
        optimizer.zero_grad()
        loss(out[data.y.isfinite()], data.y[data.y.isfinite()]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def standardise(y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled labels, and each task's centre and unit. A constant task has the unit 0."""
    centre = y.nanmean(0)
    unit = (y - centre).square().nanmean(0).sqrt()
    return (y - centre) / unit.where(unit > 0, 1), centre, unit


def scored_tasks(train: Tensor, held_out: Tensor, is_binary: bool) -> Tensor:
    """A mask of the tasks that have labels both to learn from and to be scored by."""
    if train.isinf().any() or held_out.isinf().any():
        raise SystemExit("a label is infinite; leave its cell empty if it is missing")
    tasks = train.isfinite().any(0) & held_out.isfinite().any(0)
    if not tasks.any():
        raise SystemExit("no task has labels both in training and among the held-out molecules")
    if is_binary:
        tasks &= (held_out == 0).any(0) & (held_out == 1).any(0)
    if not tasks.any():
        raise SystemExit("the split holds out molecules of one class only, so there is no AUC")
    return tasks


def roc_auc(out: Tensor, y: Tensor) -> Tensor:
    gaps = out[y == 1, None] - out[y == 0]
    return (gaps.sign().where(~gaps.isnan(), gaps).mean() + 1) / 2  # The sign of NaN would be 0.


def rmse(out: Tensor, y: Tensor) -> Tensor:
    return (out - y)[y.isfinite()].square().mean().sqrt()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("name", help="such as ESOL, Lipo or BBBP")
    option("--root", default="data/MoleculeNet", help="where it is, or is downloaded to")
    option("--model", choices=["kronecker", "gine"], default="kronecker", help="to train")
    option("--width", type=int, default=32, help="channels")
    option("--layers", type=int, default=4, help="of the model")
    option("--epochs", type=int, default=60, help="for each seed")
    option("--batch-size", type=int, default=32, help="molecules in a step")
    option("--lr", type=float, default=3e-3, help="AdamW's peak learning rate")
    option("--weight-decay", type=float, default=0.01, help="AdamW's")
    option("--seeds", type=int, nargs="+", default=[0, 1, 2], help="a run for each")
    option("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    train, *held_out = split_by_scaffold(MoleculeNet(args.root, args.name))
    y = torch.cat([each.y for each in train])
    is_binary = set(y[y.isfinite()].tolist()) == {0, 1}
    truths = [torch.cat([each.y for each in graphs]) for graphs in held_out]
    tasks = [scored_tasks(y, truth, is_binary) for truth in truths]
    scaled, centre, unit = (y, 0, 1) if is_binary else standardise(y)
    train = [each.update({"y": row[None]}) for each, row in zip(train, scaled, strict=True)]
    metric, scores = roc_auc if is_binary else rmse, defaultdict(list)
    build = kronecker if args.model == "kronecker" else GINE
    for seed in args.seeds:
        torch.manual_seed(seed)
        model = build(args.width, args.layers, y.size(1)).to(args.device)
        model = fit(model, train, is_binary, args).requires_grad_(False)
        for name, graphs, truth, scored in zip(SPLITS, held_out, truths, tasks, strict=True):
            outputs = [predict(model, each.to(args.device)) for each in DataLoader(graphs, 128)]
            out = torch.cat(outputs).cpu() * unit + centre
            by_task = torch.stack(list(map(metric, out.T, truth.T)))
            scores[name].append(by_task[scored].mean().item())
    for (name, each), scored in zip(scores.items(), tasks, strict=True):
        print(f"{name} {metric.__name__}: {fmean(each):.3f}", [round(score, 3) for score in each])
        if not scored.all():
            print(f"  over {scored.sum()} of {len(scored)} tasks; the others have too few labels")


if __name__ == "__main__":
    main()
