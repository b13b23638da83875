"""Predict the penalised logP of ZINC-12k within a time limit."""

import argparse
import time
from copy import deepcopy
from math import inf

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Linear, Module, ModuleList
from torch.nn.functional import l1_loss, smooth_l1_loss
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_geometric.data import Data
from torch_geometric.datasets import ZINC
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GINEConv, global_add_pool, global_mean_pool

from pyg_univgnn.nn import Categories, KroneckerGNN

ATOMS, BONDS = Categories(28), Categories(4)  # The bonds are numbered from 1.


def kronecker(width: int, layers: int) -> Module:
    """The settings suit a long run of Muon. Two hops are faster, and long walks show the rings."""
    tuned = {"hops": 2, "walk_length": 8, "pace": 1, "readout": ["sum", "mean"]}
    return KroneckerGNN(ATOMS, width, layers, 1, edge_dim=BONDS, level="graph", **tuned)


class GINE(Module):
    """The baseline."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = Linear(ATOMS.out_channels, width)
        self.head = MLP([2 * width, width, 1], norm=None)
        mlps = (MLP([width] * 3, norm=None) for _ in range(layers))
        self.convs = ModuleList(GINEConv(mlp, edge_dim=BONDS.out_channels) for mlp in mlps)
        self.norms = ModuleList(BatchNorm1d(width) for _ in range(layers))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        x, edge_attr = self.embedding(ATOMS(x)), BONDS(edge_attr)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + norm(conv(x, edge_index, edge_attr)).relu()
        return self.head(torch.cat([global_add_pool(x, batch) / 16, global_mean_pool(x, batch)], 1))


def predict(model: Module, data: Data) -> Tensor:
    return model(data.x, data.edge_index, edge_attr=data.edge_attr, batch=data.batch)


def load(root: str) -> list[list[Data]]:
    """The targets are standardised, and ``unit`` takes an error back to their scale."""
    splits = [list(ZINC(root, subset=True, split=split)) for split in ("train", "val", "test")]
    unit, centre = torch.std_mean(torch.cat([each.y for each in splits[0]]))

    def encode(data: Data) -> Data:
        y = (data.y.view(1, 1) - centre) / unit
        return Data(data.x, data.edge_index, data.edge_attr, y, unit=unit)

    return [list(map(encode, split)) for split in splits]


def make_optimizers(model: Module, args: argparse.Namespace) -> list[Optimizer]:
    weights, decay = list(model.parameters()), {"weight_decay": args.weight_decay}
    if args.optimizer == "adamw":
        return [torch.optim.AdamW(weights, args.lr, fused=True, **decay)]
    return [
        torch.optim.Muon([each for each in weights if each.dim() == 2], args.lr, **decay),
        torch.optim.AdamW([each for each in weights if each.dim() != 2], args.lr / 3, **decay),
    ]


def fit(model: Module, train: list[Data], val: list[Data], args: argparse.Namespace) -> None:
    """Leave in the model the average of its recent weights that validates best."""
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
    optimizers, least, best = make_optimizers(model, args), inf, average.module.state_dict()
    start, budget, epoch, spent = time.monotonic(), 60 * args.minutes / args.members, 0, 0.0
    while spent < budget:
        for data in DataLoader(train, args.batch_size, shuffle=True):
            if (done := (time.monotonic() - start) / budget) >= 1:
                break
            model.train().zero_grad()
            out = predict(model, data.to(args.device))
            (smooth_l1_loss(out, data.y) + 0.2 * l1_loss(out, data.y)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            for each in optimizers:
                each.param_groups[0]["lr"] = each.defaults["lr"] * min(20 * done, 1 - done)
                each.step()
            average.update_parameters(model)
        if (error := evaluate([average], val, args)) < least:
            least, best = error, deepcopy(average.module.state_dict())
        epoch, spent = epoch + 1, time.monotonic() - start
        print(f"epoch {epoch}, {spent / 60:.1f} minutes: {error:.4f}", flush=True)
    model.load_state_dict(best)


@torch.no_grad()
def evaluate(models: list[Module], graphs: list[Data], args: argparse.Namespace) -> float:
    """The mean absolute error of the models' mean prediction."""
    errors = []
    for data in DataLoader(graphs, 128):
        data = data.to(args.device)
        out = torch.stack([predict(model.eval(), data) for model in models]).mean(0)
        errors.append((out - data.y).flatten() * data.unit)
    return torch.cat(errors).abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--root", default="data/ZINC", help="where it is, or is downloaded to")
    option("--model", choices=["kronecker", "gine"], default="kronecker", help="to train")
    option("--width", type=int, default=32, help="channels")
    option("--layers", type=int, default=6, help="of the model")
    option("--minutes", type=float, default=60, help="for training and validation")
    option("--members", type=int, default=2, help="models that share the time, and are averaged")
    option("--batch-size", type=int, default=128, help="molecules in a step")
    option("--optimizer", choices=["muon", "adamw"], default="muon", help="Muon needs torch 2.9")
    option("--lr", type=float, default=7e-3, help="the peak learning rate")
    option("--weight-decay", type=float, default=0.1, help="decoupled, as in AdamW")
    option("--seed", type=int, default=0, help="for the weights and the batches")
    option("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if args.members < 1:
        parser.error("--members must be at least 1")
    torch.set_flush_denormal(True)
    train, val, test = load(args.root)
    torch.manual_seed(args.seed)
    build = kronecker if args.model == "kronecker" else GINE
    models = [build(args.width, args.layers).to(args.device) for _ in range(args.members)]
    for model in models:
        fit(model, train, val, args)
    print(f"parameters of a member: {sum(each.numel() for each in models[0].parameters()):,}")
    for name, graphs in ("validation", val), ("test", test):
        alone = ", ".join(f"{evaluate([model], graphs, args):.4f}" for model in models)
        print(f"{name} MAE: {evaluate(models, graphs, args):.4f} (each member alone: {alone})")


if __name__ == "__main__":
    main()
