"""Predict the energies of QM7 from coordinates, within a time limit."""

import argparse
import gzip
import json
import time
import zlib
from copy import deepcopy
from math import inf
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import l1_loss, one_hot, smooth_l1_loss
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import SchNet, global_add_pool

from pyg_univgnn import pair_distances
from pyg_univgnn.nn import KroneckerGNN

ELEMENTS, BELLS, CUTOFF = 18, 32, 2.8


class Bells(Module):
    """Gaussians from 0.8 to 6 ångström, narrowest at the lengths of bonds. Both models gain."""

    def forward(self, distances: Tensor) -> Tensor:
        centres = torch.linspace(0.05, 0.67, BELLS, device=distances.device)
        gaps = (-distances.view(-1, 1) / 2).exp() - centres
        return (-(gaps / (centres[1] - centres[0])).square() / 2).exp()


class Kronecker(Module):
    """The energy is a sum over the atoms."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.gnn = KroneckerGNN(ELEMENTS, width, layers, 1, pair_dim=BELLS, norm="layer", pace=1)

    def forward(self, z: Tensor, pos: Tensor, batch: Tensor) -> Tensor:
        x, distances = one_hot(z - 1, ELEMENTS), pair_distances(pos, batch)
        nearness = distances.apply(lambda r: 2.5 * (-(r / 1.6).square()).exp())
        atoms = self.gnn(x, pair_attr=distances.apply(Bells()), pair_weight=nearness)
        return global_add_pool(atoms, batch) / 4


def schnet(width: int, layers: int) -> Module:
    def neighbours(pos: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        """PyG's own search needs a compiled extension."""
        index = (batch[:, None] == batch).fill_diagonal_(False).nonzero().T
        lengths = (pos[index[0]] - pos[index[1]]).norm(dim=1)
        return index[:, lengths < CUTOFF], lengths[lengths < CUTOFF]

    model = SchNet(width, width, layers, BELLS, CUTOFF, interaction_graph=neighbours)
    model.distance_expansion = Bells()
    return model


def predict(model: Module, data: Data) -> Tensor:
    return model(data.z, data.pos, data.batch)


def parse(line: str) -> dict[str, Tensor]:
    """The ``z``, ``pos`` and ``y`` of one molecule. A ``y`` of null becomes NaN."""
    row = json.loads(line)
    z, pos, y = (torch.from_numpy(np.array(row[key], float)) for key in ("z", "pos", "y"))
    if z.dim() != 1 or not len(z) or not set(z.tolist()) <= set(range(1, ELEMENTS + 1)):
        raise ValueError(f"z is {row['z']}")
    if pos.shape != (len(z), 3) or not pos.isfinite().all():
        raise ValueError(f"pos is {row['pos']}")
    if y.dim() or y.isinf():
        raise ValueError(f"y is {row['y']}")
    return {"z": z.long(), "pos": pos.float(), "y": y}


def read(file: Path) -> list[dict[str, Tensor]]:
    """The molecules whose energy is known."""
    try:
        with gzip.open(file, "rt", encoding="utf-8-sig") as text:
            lines = [(number, line) for number, line in enumerate(text, 1) if line.strip()]
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise SystemExit(f"Cannot read {file} as UTF-8 text, packed by gzip: {error}") from None
    rows = []
    for number, line in lines:
        try:
            rows.append(parse(line))
        except (KeyError, TypeError, ValueError) as error:
            raise SystemExit(
                f"{file}, line {number}, {line.strip()[:40]!r}: molecule {len(rows) + 1} needs one "
                f"line with a JSON object of z (each from 1 to {ELEMENTS}), pos (three finite "
                f"numbers for each z) and y (a finite number, or null). {error!r:.200}"
            ) from None
    known = [row for row in rows if not row["y"].isnan()]
    if len(known) < len(rows):
        print(f"{len(rows) - len(known)} of {len(rows)} molecules have no y, and are left out")
    return known


def load(file: Path, training: int) -> list[list[Data]]:
    """The targets are what a linear fit to the elements leaves, in units of its error."""
    rows = read(file)
    if not 1 <= training <= len(rows) - 2:
        raise SystemExit(f"{file} has {len(rows)} molecules, and cannot spare {training} to train")
    rows = [rows[i] for i in torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    counts = torch.stack([one_hot(row["z"] - 1, ELEMENTS).sum(0) for row in rows])
    counts, y = counts.double(), torch.stack([row["y"] for row in rows])[:, None]
    y = (y - counts @ counts[:training].pinverse() @ y[:training]).float()
    varies = y[:training].min() < y[:training].max()
    unit, half = y[:training].std() if varies else torch.tensor(1.0), (len(rows) + training) // 2
    graphs = [
        Data(z=row["z"], pos=row["pos"], y=rest[None] / unit, unit=unit)
        for row, rest in zip(rows, y, strict=True)
    ]
    return [graphs[:training], graphs[training:half], graphs[half:]]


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
    start, budget, epoch, spent = time.monotonic(), 60 * args.minutes, 0, 0.0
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
        if (error := evaluate(average, val, args)) < least:
            least, best = error, deepcopy(average.module.state_dict())
        epoch, spent = epoch + 1, time.monotonic() - start
        print(f"epoch {epoch}, {spent / 60:.1f} minutes: {error:.4f}", flush=True)
    model.load_state_dict(best)


@torch.no_grad()
def evaluate(model: Module, graphs: list[Data], args: argparse.Namespace) -> float:
    batches = (data.to(args.device) for data in DataLoader(graphs, 128))
    errors = [(predict(model.eval(), data) - data.y).flatten() * data.unit for data in batches]
    return torch.cat(errors).abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("file", type=Path, help="gzipped JSON, a molecule a line: z, pos in ångström, y")
    option("--training", type=int, default=5000, help="molecules; the rest validate and test")
    option("--model", choices=["kronecker", "schnet"], default="kronecker", help="to train")
    option("--width", type=int, default=48, help="channels")
    option("--layers", type=int, default=4, help="of the model")
    option("--minutes", type=float, default=30, help="for training and validation")
    option("--batch-size", type=int, default=32, help="molecules in a step")
    option("--optimizer", choices=["muon", "adamw"], default="muon", help="Muon needs torch 2.9")
    option("--lr", type=float, default=5e-3, help="the peak learning rate")
    option("--weight-decay", type=float, default=0.03, help="decoupled, as in AdamW")
    option("--seed", type=int, default=0, help="for the weights and the batches")
    option("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    train, val, test = load(args.file, args.training)
    torch.manual_seed(args.seed)
    build = Kronecker if args.model == "kronecker" else schnet
    model = build(args.width, args.layers).to(args.device)
    fit(model, train, val, args)
    print(f"parameters: {sum(each.numel() for each in model.parameters()):,}")
    print(f"validation MAE: {evaluate(model, val, args):.4f}")
    print(f"test MAE: {evaluate(model, test, args):.4f}")


if __name__ == "__main__":
    main()
