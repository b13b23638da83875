"""Predict properties of MoleculeNet from SMILES, on scaffolds that training has not seen."""

import argparse
from collections import defaultdict
from functools import partial
from statistics import fmean

import torch
from rdkit.Chem import CanonSmiles
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from torch import Tensor
from torch.nn import BatchNorm1d, Linear, Module, ModuleList
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss, one_hot
from torch.optim import Optimizer
from torch_geometric.data import Data
from torch_geometric.datasets import MoleculeNet
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINEConv, global_add_pool, global_mean_pool
from torch_geometric.utils.smiles import e_map, from_smiles, x_map

from pyg_univgnn.nn import KroneckerGNN

ATOMS, BONDS = (sum(map(len, each.values())) for each in (x_map, e_map))
SPLITS = "validation", "test"


def kronecker(width: int, layers: int, targets: int, norm: str) -> Module:
    pairs = {"hops": 2, "walk_length": 4, "gated": True, "act": "silu", "norm": norm}
    graphs = {"level": "graph", "readout": ["sum", "mean"]}
    return KroneckerGNN(ATOMS, width, layers, targets, edge_dim=BONDS, **pairs, **graphs)


class GINE(Module):
    """The baseline, with the same two readouts."""

    def __init__(self, width: int, layers: int, targets: int) -> None:
        super().__init__()
        self.embedding = Linear(ATOMS, width)
        mlps = (MLP([width] * 3, norm=None) for _ in range(layers))
        self.convs = ModuleList(GINEConv(mlp, edge_dim=BONDS) for mlp in mlps)
        self.norms = ModuleList(BatchNorm1d(width) for _ in range(layers))
        self.head = MLP([2 * width, width, targets], norm=None)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        x = self.embedding(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, edge_index, edge_attr)).relu()
        return self.head(torch.cat([global_add_pool(x, batch) / 16, global_mean_pool(x, batch)], 1))


def predict(model: Module, data: Data) -> Tensor:
    return model(data.x, data.edge_index, edge_attr=data.edge_attr, batch=data.batch)


def encode(smiles: str, y: Tensor) -> Data:
    """PyG's ``from_smiles`` gives categories, which must not be read as numbers."""
    data = from_smiles(CanonSmiles(smiles))  # Its chirality follows the order of the atoms.
    atoms, bonds = (
        torch.cat([one_hot(c, len(k)) for c, k in zip(ids.T, kinds.values(), strict=True)], 1)
        for ids, kinds in ((data.x, x_map), (data.edge_attr, e_map))
    )
    return Data(atoms.float(), data.edge_index, bonds.float(), y)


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


def make_optimizers(model: Module, steps: int, args: argparse.Namespace) -> list[Optimizer]:
    weights, fitting = list(model.parameters()), min(0.5, 6 / (args.lr * steps))
    decay = {"weight_decay": fitting if args.weight_decay is None else args.weight_decay}
    if args.optimizer == "adamw":
        return [torch.optim.AdamW(weights, args.lr, fused=True, **decay)]
    return [
        torch.optim.Muon([each for each in weights if each.dim() == 2], args.lr, **decay),
        torch.optim.AdamW([each for each in weights if each.dim() != 2], args.lr / 3, **decay),
    ]


def fit(model: Module, train: list[Data], is_binary: bool, args: argparse.Namespace) -> Module:
    """A missing label is NaN."""
    loader = DataLoader(train, min(args.batch_size, len(train)), shuffle=True, drop_last=True)
    optimizers = make_optimizers(model, steps := args.epochs * len(loader), args)
    loss = binary_cross_entropy_with_logits if is_binary else mse_loss
    for step, data in enumerate(data for _ in range(args.epochs) for data in loader):
        if data.y.isnan().all():
            continue
        out, done = predict(model, data.to(args.device)), (step + 0.5) / steps
        model.zero_grad()
        loss(out[data.y.isfinite()], data.y[data.y.isfinite()]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for each in optimizers:
            each.param_groups[0]["lr"] = each.defaults["lr"] * min(20 * done, 1 - done)
            each.step()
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
    option("--layers", type=int, default=3, help="of the model")
    option("--norm", choices=["pair", "layer"], default="pair", help="of KroneckerGNN")
    option("--epochs", type=int, default=30, help="for each seed")
    option("--batch-size", type=int, default=32, help="molecules in a step")
    option("--optimizer", choices=["muon", "adamw"], default="muon", help="Muon needs torch 2.9")
    option("--lr", type=float, default=1e-2, help="the peak learning rate")
    option("--weight-decay", type=float, help="as in AdamW; None gives less to more steps")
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
    build = partial(kronecker, norm=args.norm) if args.model == "kronecker" else GINE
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
