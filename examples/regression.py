"""Train one-layer networks on a number for each set or hypergraph, beside a trivial baseline."""

import argparse
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from tqdm import trange

from pyg_univgnn import GraphTensor


def parse_arguments(description: str, epochs: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=1000, help="to train on, and to test on")
    parser.add_argument("--epochs", type=int, default=epochs, help="for each network")
    parser.add_argument("--lr", type=float, default=0.03, help="Adam's initial learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the data and the weights")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    args = parser.parse_args()
    if args.samples < 10 or args.epochs < 1:
        parser.error("--samples must be at least 10, and --epochs at least 1")
    return args


def compare(
    draw: Callable[[], Data],
    to_tensor: Callable[[Data], GraphTensor],
    networks: dict[str, torch.nn.Module],
    args: argparse.Namespace,
) -> None:
    """Each sample has a target ``y``, and ``trivial`` features for a baseline of least squares."""
    seed_everything(args.seed)
    train, test = ([draw() for _ in range(args.samples)] for _ in range(2))
    spread, centre = torch.std_mean(_stack(train, "y"))
    for sample in train + test:
        sample.y = (sample.y - centre) / spread

    fit = torch.linalg.lstsq(_stack(train, "trivial"), _stack(train, "y")).solution
    predictions = {"baseline": _stack(test, "trivial") @ fit}
    for name, network in networks.items():
        seed_everything(args.seed)
        network.to(args.device).reset_parameters()
        _train(network, name, to_tensor, train, args)
        with torch.no_grad():
            batches = (to_tensor(data.to(args.device)) for data in DataLoader(test, 100))
            predictions[name] = torch.cat([network(batch).values for batch in batches]).cpu()

    truth = _stack(test, "y")
    print(f"\n{'':<20}test MSE / variance")
    for name, predicted in predictions.items():
        print(f"{name:<20}{mse_loss(predicted, truth) / truth.var(correction=0):>19.4f}")


def _train(
    network: torch.nn.Module,
    name: str,
    to_tensor: Callable[[Data], GraphTensor],
    samples: Sequence[Data],
    args: argparse.Namespace,
) -> None:
    loader = DataLoader(samples, batch_size=25, shuffle=True)
    optimizer = torch.optim.Adam(network.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for _ in trange(args.epochs, desc=f"{name:<20}", unit="epoch"):
        for data in loader:
            data = data.to(args.device)
            optimizer.zero_grad()
            mse_loss(network(to_tensor(data)).values, data.y).backward()
            optimizer.step()
            schedule.step()


def _stack(samples: Sequence[Data], name: str) -> Tensor:
    return torch.cat([sample[name] for sample in samples])
